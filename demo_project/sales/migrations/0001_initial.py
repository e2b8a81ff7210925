import uuid

import django.db.models.deletion
from django.db import migrations, models

import vistack_cache.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Sale",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("total", models.PositiveIntegerField()),
                ("per_buyer", models.PositiveIntegerField()),
                ("starts", models.DateTimeField()),
                ("ends", models.DateTimeField()),
            ],
            bases=(vistack_cache.models.CachedModelMixin, models.Model),
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("buyer", models.CharField(max_length=40)),
                ("token", models.CharField(max_length=80, unique=True)),
                ("units", models.PositiveIntegerField()),
                (
                    "sale",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="orders",
                        to="sales.sale",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Inventory",
            fields=[
                (
                    "sale",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="sales.sale",
                    ),
                ),
                ("units", models.IntegerField()),
            ],
            options={
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("units__gte", 0)), name="never_oversold"
                    )
                ],
            },
        ),
    ]
