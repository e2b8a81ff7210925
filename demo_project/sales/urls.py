from django.urls import path

from . import views

app_name = "sales"
urlpatterns = [
    path("", views.current, name="current"),
    path("order/", views.order, name="order"),
    path("door/", views.door, name="door"),
    path("restart/", views.restart, name="restart"),
]
