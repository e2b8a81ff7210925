"""What is done to a single server. Each fault breaks it only inside ``with window()``."""

from time import sleep

from tests.support.topologies import ask


def kill(server, window):
    (server.directory / "dump.rdb").unlink(missing_ok=True)
    with window():
        server.kill()
        sleep(0.5)
        server.start()


def freeze(server, window):
    with window():
        server.freeze()
        sleep(1.5)  # Longer than a local tier may go on by itself.
        server.thaw()


def flush(server, window):
    with window():
        ask(server, "FLUSHALL")


def rewind(server, window):
    ask(server, "SAVE")
    sleep(0.5)  # These writes are delivered, and the restart undoes their invalidations.
    with window():
        server.kill()
        server.start()


FAULTS = [kill, freeze, flush, rewind]
