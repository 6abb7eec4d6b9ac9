"""A TCP relay on loopback, which cuts, stalls and records what passes."""

import math
import socket
import threading
from contextlib import suppress


class Relay:
    """`budget()` gives the bytes that each direction of a new connection carries until its cut."""

    def __init__(self, target, budget=None):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.budget = budget
        self.recorded = None  # Set it to a bytearray.
        self.connections = 0
        self._flowing = threading.Event()
        self._flowing.set()
        self._until_stall = math.inf
        self._sockets = set()
        self._abandoned = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for connection in self._sockets.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stall(self):
        self._flowing.clear()

    def stall_after(self, count):
        """Stalls once so many more bytes have passed."""
        self._until_stall = count

    def flow(self):
        self._until_stall = math.inf
        self._flowing.set()

    def swallow(self):
        """The present connections carry nothing more, not even their end. New ones work."""
        self._abandoned |= self._sockets

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.flow()
        for connection in self._abandoned:
            connection.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        for connection in (near, far):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets |= {near, far}
        self.connections += 1
        back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
        back.start()
        self._carry(near, far)
        back.join()
        for connection in {near, far} - self._abandoned:
            self._sockets.discard(connection)
            connection.close()

    def _carry(self, source, sink):
        left = self.budget() if self.budget else 1 << 62
        with suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 16))):
                self._until_stall -= len(data)
                if self._until_stall < 0:
                    self.stall()
                self._flowing.wait()
                if self.recorded is not None:
                    self.recorded += data
                if source not in self._abandoned:
                    sink.sendall(data)
                    left -= len(data)
        for connection in {source, sink} - self._abandoned:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
