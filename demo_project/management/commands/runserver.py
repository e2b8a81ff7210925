import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from django.conf import settings
from django.contrib.staticfiles.management.commands import runserver
from django.core.management import CommandError, call_command
from django.core.servers.basehttp import WSGIServer
from django.utils.autoreload import DJANGO_AUTORELOAD_ENV

from ...redis_server import RedisServer


class Server(WSGIServer):
    request_queue_size = 128  # With Django's 10, a crowd spends seconds waiting to connect.


class Command(runserver.Command):
    help = "Start the demo: its Redis unless REDIS_URL names one, its database, and the site."
    server_cls = Server

    def run(self, **options):
        path = settings.PRIVATE_REDIS
        if path is None or os.environ.get(DJANGO_AUTORELOAD_ENV) or is_listening(path):
            super().run(**options)
            return
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *args: sys.exit(0))
        with ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(path.unlink, missing_ok=True)
            try:
                stack.enter_context(
                    RedisServer("--port", "0", "--unixsocket", str(path), "--unixsocketperm", "600")
                )
            except RuntimeError as error:
                raise CommandError(error) from error
            self.stdout.write(f"Started a private Redis at {path}")
            self.stdout.flush()
            # This process only keeps Redis. The site runs in a child, so Redis outlives reloads
            # and is stopped however the child ends. The child still obeys --noreload.
            super().run(**{**options, "use_reloader": True})

    def check_migrations(self):
        """Where Django would only warn about the database, set it up."""
        call_command("seed", stdout=self.stdout)

    def on_bind(self, server_port):
        super().on_bind(server_port)
        # A real site runs this as a process of its own.
        threading.Thread(
            target=call_command, args=["flush_counters", "--every=10"], daemon=True
        ).start()


def is_listening(path: Path) -> bool:
    """Whether another ``runserver`` has started the demo's Redis already."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
