"""A TCP proxy in front of a test's own Redis, which can lose, cut and delay replies."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """``on_reply(request, reply)`` returns the bytes to pass on. Anything less cuts the line."""

    def __init__(self, server):
        self.server_port = server.port
        self.on_reply = None
        self.requests = []
        self.refusing = False
        self.sockets = []
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self.listener.getsockname()[1]
        self.acceptor = threading.Thread(target=self._accept, daemon=True)
        self.acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self.listener)
        self.acceptor.join()
        self.cut()

    def url(self, db=0):
        return f"redis://127.0.0.1:{self.port}/{db}"

    def cut(self):
        """Close every connection, and each new one until ``mend``."""
        self.refusing = True
        while self.sockets:
            _hang_up(self.sockets.pop())

    def mend(self):
        self.refusing = False

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self.listener.accept()[0])

    def _connect(self, client):
        try:
            server = socket.create_connection(("127.0.0.1", self.server_port))
        except OSError:
            _hang_up(client)
            return
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sockets += [client, server]
        if self.refusing:
            _hang_up(client, server)
            return
        last = [b""]

        def request(data):
            last[0] = data
            self.requests.append(data)
            return data

        def reply(data):
            hook = self.on_reply
            return hook(last[0], data) if hook else data

        for args in ((client, server, request), (server, client, reply)):
            threading.Thread(target=_pump, args=args, daemon=True).start()


def _pump(source, target, change):
    with suppress(OSError):
        while data := source.recv(2**20):
            passed = change(data)
            target.sendall(passed)
            if passed != data:
                break
    _hang_up(source, target)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
