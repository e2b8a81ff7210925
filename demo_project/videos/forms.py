from django import forms

from .models import Video


class TitleForm(forms.ModelForm):
    class Meta:
        model = Video
        fields = ["title"]
