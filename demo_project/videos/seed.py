"""Sample channels and videos."""

from datetime import date, timedelta

from django.db import transaction

from .models import Channel, Video

_BATCH = 5000

#: Name, motif, hue, description and titles.
_CHANNELS = [
    (
        "Open Water",
        Channel.Motif.WAVES,
        225,
        "Tides, currents and the small boats that depend on them.",
        [
            "Why there are two tides a day",
            "Reading a wave before it breaks",
            "Five knots that hold when wet",
            "A night crossing by lighthouse",
        ],
    ),
    (
        "Slow Kitchen",
        Channel.Motif.BOWLS,
        50,
        "Few ingredients, plenty of time.",
        [
            "Bread from flour, water and salt",
            "A clear broth in six hours",
            "Pulling noodles by hand",
            "What an onion does in forty minutes",
        ],
    ),
    (
        "Night Sky",
        Channel.Motif.ORBITS,
        290,
        "Astronomy for a balcony and a pair of binoculars.",
        [
            "Finding Andromeda without a telescope",
            "The moons of Jupiter over one week",
            "Why Mars sometimes moves backwards",
            "An eclipse, minute by minute",
        ],
    ),
    (
        "High Trails",
        Channel.Motif.PEAKS,
        160,
        "Long walks above the tree line.",
        [
            "Three passes before sunset",
            "Packing for a week in seven kilos",
            "How a glacier carves a valley",
            "Map and compass in thick fog",
        ],
    ),
    (
        "Practice Room",
        Channel.Motif.KEYS,
        5,
        "Music theory, played before it is explained.",
        [
            "The circle of fifths at the piano",
            "Three against two, slowly",
            "Why no piano is quite in tune",
            "A walking bass line in twelve bars",
        ],
    ),
    (
        "City Lines",
        Channel.Motif.BLOCKS,
        255,
        "How streets, bridges and timetables work.",
        [
            "What holds up a suspension bridge",
            "The last tram of the night",
            "Why buses arrive in threes",
            "Where the rain goes",
        ],
    ),
]


@transaction.atomic
def seed(count: int = 24) -> int:
    """Add videos until there are ``count``, and return how many that took."""
    channels = []
    for name, motif, hue, about, titles in _CHANNELS:
        defaults = {"motif": motif, "hue": hue, "about": about}
        channels.append((Channel.objects.get_or_create(name=name, defaults=defaults)[0], titles))

    def video(number: int) -> Video:
        episode, turn = divmod(number, len(channels))
        channel, titles = channels[turn]
        part, index = divmod(episode, len(titles))
        return Video(
            channel=channel,
            title=f"{titles[index]}, part {part + 1}" if part else titles[index],
            seconds=190 + number * 397 % 1300,
            published=date.today() - timedelta(days=number * 3 % 3650),
        )

    numbers = range(Video.objects.count(), count)
    for start in range(0, len(numbers), _BATCH):
        Video.objects.bulk_create(map(video, numbers[start : start + _BATCH]))
    return len(numbers)
