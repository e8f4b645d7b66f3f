"""A TCP balancer on loopback, which can also stall or drop its connections."""

import contextlib
import itertools
import socket
import threading


class Balancer:
    """Gives each new connection to the next of some local ports. While `flowing` is clear, it passes nothing on."""

    def __init__(self, ports):
        self._ports, self._sockets = itertools.cycle(ports), set()
        self.flowing = threading.Event()
        self.flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)  # so that a stall fills the sender
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", next(self._ports)))
                except OSError:
                    near.close()
                    continue
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(source)
                    threading.Thread(target=self._pass_on, args=(source, sink), daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and self.flowing.wait():
                sink.sendall(data)
        _hang_up(sink)
        self._sockets.discard(source)

    def drop_connections(self):
        for each in self._sockets.copy():
            _hang_up(each)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.drop_connections()
        self.flowing.set()


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
