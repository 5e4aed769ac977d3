"""A relay on loopback between a subject's clients and its servers, in which each request can be held.

It knows no protocol. A *request* is what a client sends from one answer of the server to the next. Each worker gets
ports of its own, which is how the relay knows whose request it holds. The supervisor polls it, so it needs no thread.
"""

import re
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from lab.trials.faults.power import generic
from lab.trials.faults.worker_pool import Worker

HOST = "127.0.0.1"
CHUNK_BYTES = 1 << 20
SHOWN_BYTES, SHOWN_WORDS = 200, 4
VERBS = "begin|start|commit|rollback|savepoint|release|select|with|show|set|lock|insert|update|delete|merge|copy|create"
VERBS += "|drop|alter|truncate"
STATEMENT = re.compile(rf"(?is)(?:(?<![a-z])|(?<=[\0-\x1f].))({VERBS})(?![a-z]).*")  # a length may read as a letter
VALUES = re.compile(
    r"(?i)[\0'(?=:@]|\",|--|/\*| HTTP/|\w*(auth|pass|pwd|secret|token|key\b|credential|identified|login)"
)


def opening(request: bytes) -> str:
    """The first words of a request, up to anything that could be a value or a credential.

    Of a binary protocol only SQL is shown, and nothing of PostgreSQL's password message, which may read like SQL.
    """
    text = request[:SHOWN_BYTES].decode("latin-1").replace("\n", " ")
    if re.search(r"[\0-\x08]", text):
        statement = None if text.startswith("p\0") else STATEMENT.search(text)
        text = statement[0] if statement else ""
    elif len(text.split()) == 1 and not re.fullmatch(r'[A-Z]+\s*|[\[{]".*', text):  # it may be a bare password
        text = ""
    words = re.findall(r"(?a)(?<![\w$])[A-Za-z/][\w./-]*", VALUES.split(text)[0])
    return generic(" ".join(words[:SHOWN_WORDS]))


@dataclass(eq=False)
class Link:
    """One connection of a worker to a server."""

    worker: Worker
    server: str
    client: socket.socket | None  # None once the client has been cut off
    upstream: socket.socket
    request: bytearray = field(default_factory=bytearray)  # what the server has yet to be sent
    answer: bytearray = field(default_factory=bytearray)  # and the client
    held: bool = False
    unanswered: bool = False
    muted: bool = False  # answers are thrown away
    client_done: bool = False
    server_done: bool = False

    def cut_client(self) -> None:
        if self.client:
            self.client.close()
        self.client, self.muted = None, True

    def close(self) -> None:
        self.cut_client()
        self.upstream.close()
        self.server_done, self.unanswered = True, False

    def let_through(self) -> None:
        self.held = False
        self.forward()

    def hear_client(self) -> bool:
        """Returns whether a new request has begun, which is then held."""
        if not self.client or self.client_done or (sent := _received(self.client)) is None:
            return False
        self.request += sent
        self.client_done = not sent
        if is_new := bool(sent) and not self.unanswered:
            self.held = self.unanswered = True
        return is_new

    def hear_server(self) -> None:
        if not self.server_done and (sent := _received(self.upstream)) is not None:
            self.answer += b"" if self.muted else sent
            self.server_done, self.unanswered = not sent, self.held

    def forward(self) -> None:
        if not self.held:
            _send(self.upstream, self.request)
            if self.client_done and not self.request:
                with suppress(OSError):
                    self.upstream.shutdown(socket.SHUT_WR)
        if self.client:
            _send(self.client, self.answer)
        if self.server_done and not (self.client and self.answer):
            self.close()


class Relay:
    def __init__(self, on_request: Callable[[Link], None]) -> None:
        self.on_request = on_request
        self.serving: dict[str, int] = {}  # the true port of each server that is ready. Clients of the others wait.
        self.listeners: dict[tuple[Worker, str], socket.socket] = {}
        self.links: list[Link] = []

    def port(self, worker: Worker, server: str) -> int:
        if (worker, server) not in self.listeners:
            self.listeners[worker, server] = socket.create_server((HOST, 0))
        return int(self.listeners[worker, server].getsockname()[1])

    def awaited_by(self, worker: Worker) -> set[str]:
        """The servers that have a request of this worker's, and have not answered it."""
        mine = (link for link in self.links if link.worker is worker and link.client)
        return {link.server for link in mine if link.unanswered and not link.held}

    def sources(self) -> Iterator[tuple[int, int, Callable[[], None]]]:
        """Descriptors, the events to poll them for, and what to call then."""
        self.links = [link for link in self.links if link.upstream.fileno() >= 0]
        for (worker, server), listener in self.listeners.items():
            if server in self.serving:
                yield listener.fileno(), select.POLLIN, partial(self._accept, worker, server)
        for link in self.links:
            ends = (link.client, link.client_done, link.answer), (link.upstream, link.server_done, link.request)
            for end, is_done, unsent in ends:
                may_send = bool(unsent) and (end is link.client or not link.held)
                if end and (events := select.POLLIN * (not is_done) | select.POLLOUT * may_send):
                    yield end.fileno(), events, partial(self._pump, link)

    def close(self) -> None:
        for link in self.links:
            link.close()
        for listener in self.listeners.values():
            listener.close()

    def _accept(self, worker: Worker, server: str) -> None:
        client, upstream = self.listeners[worker, server].accept()[0], socket.socket()
        upstream.connect_ex((HOST, self.serving[server]))  # if it fails, the client is hung up on
        for end in (client, upstream):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.links.append(link := Link(worker, server, client, upstream))
        self._pump(link)

    def _pump(self, link: Link) -> None:
        link.hear_server()
        if link.hear_client():
            self.on_request(link)
        link.forward()


def _received(end: socket.socket) -> bytes | None:
    """Empty at the end of the stream, and None if nothing has come."""
    try:
        return end.recv(CHUNK_BYTES)
    except OSError as error:
        return None if isinstance(error, BlockingIOError) else b""


def _send(end: socket.socket, unsent: bytearray) -> None:
    try:
        del unsent[: end.send(unsent) if unsent else 0]
    except OSError as error:
        if not isinstance(error, BlockingIOError):
            unsent.clear()
