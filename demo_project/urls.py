from django.contrib import admin
from django.contrib.staticfiles.urls import staticfiles_urlpatterns
from django.urls import include, path

urlpatterns = [
    path("", include("demo_project.videos.urls")),
    path("sale/", include("demo_project.sales.urls")),
    path("admin/", admin.site.urls),
    *staticfiles_urlpatterns(),
]
