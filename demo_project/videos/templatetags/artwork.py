"""A thumbnail is its channel's motif, in a shade and a crop of the video's own."""

from django import template

register = template.Library()


@register.filter
def hue(video):
    return video.channel.hue + video.pk * 13 % 50 - 25


@register.filter
def crop(video):
    return 10 + video.pk * 59 % 140
