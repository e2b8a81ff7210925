import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from django.core.management import BaseCommand, CommandError

from ...redis_server import RedisServer
from ...tour.chapters import CHAPTERS, Stage
from ...tour.narrator import Narrator
from ...tour.sites import Site, SiteFailed, environment, manage


class Command(BaseCommand):
    help = "Run the site on a temporary database and Redis, and show what the cache does for it."

    def handle(self, *args, **options):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        started = time.monotonic()
        tell = Narrator(self)
        tell.say("Starting the demo site: two processes, a temporary database, a private Redis.")
        try:
            with ExitStack() as stack:
                stage = self.set_up(stack)
                for chapter in CHAPTERS:
                    chapter(stage, tell)
        except SiteFailed as error:
            raise CommandError(error) from error
        if tell.broken:
            raise CommandError(f"This did not hold: {' '.join(tell.broken)}")
        tell.say(f"\nEvery claim held, in {time.monotonic() - started:.0f} s. To browse the site:")
        tell.say(f"   {python()} manage.py runserver")

    def set_up(self, stack: ExitStack) -> Stage:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="vistack-tour-")))
        try:
            redis = stack.enter_context(RedisServer())
        except RuntimeError as error:
            raise CommandError(error) from error
        env = environment(
            folder, DJANGO_SETTINGS_MODULE="demo_project.tour.settings", REDIS_URL=redis.url()
        )
        manage(env, "seed")
        a, b = (stack.enter_context(Site(env, folder / log, "--noreload")) for log in "ab")
        return Stage(a.wait(), b.wait(), redis, env)


def python() -> Path:
    """This interpreter, as one would type it here."""
    path = Path(sys.executable)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
