from django.db import models

from vistack_cache.models import CachedModelMixin


class Channel(CachedModelMixin, models.Model):
    name = models.CharField(max_length=50, default="")


class Tag(models.Model):
    """Not watched."""

    name = models.CharField(max_length=50, default="")


class Video(CachedModelMixin, models.Model):
    cache_bloom = True

    title = models.CharField(max_length=100, default="")
    slug = models.SlugField(unique=True, null=True)
    channel = models.ForeignKey(Channel, models.CASCADE, null=True)
    plays = models.IntegerField(default=0)
    likes = models.IntegerField(default=0)
    details = models.JSONField(default=dict)
    tags = models.ManyToManyField(Tag)
