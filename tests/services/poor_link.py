"""A loopback link to one of the tests' own services, which can be slow or cut."""

import socket
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"


class PoorLink:
    def __init__(self, port: int, bytes_per_s: float | None = None) -> None:
        """All connections, in both directions, share any `bytes_per_s`."""
        self._bytes_per_s, self._link, self._free_at = bytes_per_s, threading.Lock(), 0.0
        self._upstream = HOST, port
        self._listener = socket.create_server((HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self.cut = False  # while set, whoever sends anything is hung up on
        self.fired = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "PoorLink":
        return self

    def __exit__(self, *_: object) -> None:
        hang_up(self._listener)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward, args=(server, client), daemon=True).start()
            while sent := client.recv(1 << 16):
                if self.cut:
                    self.fired += 1
                    break
                server.sendall(self._slowed(sent))
            hang_up(client)
            hang_up(server)

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while received := source.recv(1 << 16):
                target.sendall(self._slowed(received))
            target.shutdown(socket.SHUT_WR)

    def _slowed(self, sent: bytes) -> bytes:
        if self._bytes_per_s:
            with self._link:
                arrival = self._free_at = max(self._free_at, time.monotonic()) + len(sent) / self._bytes_per_s
            time.sleep(max(0, arrival - time.monotonic()))
        return sent


def hang_up(end: socket.socket) -> None:
    with suppress(OSError), end:
        end.shutdown(socket.SHUT_RDWR)
