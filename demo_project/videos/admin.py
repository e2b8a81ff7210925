from django.contrib import admin

from .models import Channel, Video

admin.site.register(Channel)


@admin.register(Video)
class VideoAdmin(admin.ModelAdmin):
    list_display = ["title", "channel", "published", "plays", "likes"]
    list_filter = ["channel"]
    search_fields = ["title"]

    def save_model(self, request, obj, form, change):
        # Saving every column could undo a flush of the counters.
        obj.save(update_fields=form.changed_data if change else None)
