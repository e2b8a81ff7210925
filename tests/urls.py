from django.contrib import admin
from django.urls import path

from vistack_cache.monitoring.prometheus import metrics

urlpatterns = [path("admin/", admin.site.urls), path("metrics", metrics)]
