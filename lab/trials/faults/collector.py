"""A telemetry collector that is down: a loopback port of our own, which hangs up on callers or leaves them waiting."""

import socket
import threading
from contextlib import ExitStack, suppress


class DeadCollector:
    def __init__(self, *, stalls: bool) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.called = threading.Event()
        address = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": address,
            "OPENLINEAGE_URL": address,
            "no_proxy": "127.0.0.1",
            "OTEL_BSP_SCHEDULE_DELAY": "5",
        }
        threading.Thread(target=self._listen, args=(stalls,), daemon=True).start()

    def _listen(self, stalls: bool) -> None:
        with ExitStack() as waiting, suppress(OSError):
            while True:
                caller = waiting.enter_context(self.listener.accept()[0])
                self.called.set()
                if not stalls:
                    caller.close()

    def close(self) -> None:
        with self.listener, suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # wakes the thread from accept
