import django.db.models.deletion
from django.db import migrations, models

import vistack_cache.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Channel",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=50, unique=True)),
                ("about", models.CharField(max_length=200)),
                (
                    "motif",
                    models.CharField(
                        choices=[
                            ("WAVES", "Waves"),
                            ("PEAKS", "Peaks"),
                            ("ORBITS", "Orbits"),
                            ("BLOCKS", "Blocks"),
                            ("BOWLS", "Bowls"),
                            ("KEYS", "Keys"),
                        ],
                        max_length=10,
                    ),
                ),
                (
                    "hue",
                    models.PositiveSmallIntegerField(help_text="Of its thumbnails, from 0 to 359."),
                ),
            ],
            bases=(vistack_cache.models.CachedModelMixin, models.Model),
        ),
        migrations.CreateModel(
            name="Video",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("title", models.CharField(max_length=100)),
                ("seconds", models.PositiveIntegerField()),
                ("published", models.DateField()),
                ("plays", models.PositiveBigIntegerField(default=0, editable=False)),
                ("likes", models.PositiveBigIntegerField(default=0, editable=False)),
                (
                    "channel",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="videos",
                        to="videos.channel",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["published", "id"], name="video_by_date"),
                    models.Index(fields=["plays", "id"], name="video_by_plays"),
                    models.Index(fields=["channel", "plays", "id"], name="video_by_channel_plays"),
                ],
            },
            bases=(vistack_cache.models.CachedModelMixin, models.Model),
        ),
    ]
