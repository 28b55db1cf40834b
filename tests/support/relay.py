"""A TCP relay on loopback that can hold, cut or alter what flows towards its target."""

import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    def __init__(self, target_port, *, port=0, host=None):
        """The target is on loopback too, or on a `Host` of benchmarks/namespaces.py."""
        self._target = (host.address if host else "127.0.0.1", target_port)
        self._create_socket = host.socket if host else socket.socket
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._sockets = []
        self._flowing = threading.Event()
        self._flowing.set()
        # Offsets count within each connection.
        self._hold_from = 0
        self.flip_at = None
        self.cut_at = None
        self.is_holding = threading.Event()
        self.overheard = None  # set it to a bytearray to keep what passes, both ways

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    @contextmanager
    def holding(self, from_offset=0):
        self._hold_from = from_offset
        self.is_holding.clear()
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        _close(*sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = self._create_socket()
                if far.connect_ex(self._target):
                    _close(near, far)
                    continue
                self._sockets = [each for each in self._sockets if each.fileno() >= 0] + [near, far]
                threading.Thread(target=self._pump, args=(near, far, self._meddle), daemon=True).start()
                threading.Thread(target=self._pump, args=(far, near, lambda data, _: data), daemon=True).start()

    def _pump(self, source, sink, meddle):
        offset = 0
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(4096):
                if self.overheard is not None:
                    self.overheard += data
                sink.sendall(meddle(bytearray(data), offset))
                offset += len(data)
        _close(source, sink)

    def _meddle(self, data, offset):
        span = range(offset, offset + len(data))
        if span.stop > self._hold_from and not self._flowing.is_set():
            self.is_holding.set()
            self._flowing.wait()
        if self.cut_at in span:
            raise ConnectionResetError
        if self.flip_at in span:
            data[self.flip_at - offset] ^= 0x40
        return data


def _close(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
