"""Notifications through RabbitMQ: a quorum queue, publisher confirms, manual acknowledgement and dead letters."""

import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pika
from pika import exceptions
from pika.adapters.blocking_connection import BlockingChannel
from pika.adapters.utils.connection_workflow import AMQPConnectorException

from lab.errors import StoreError
from lab.store.patience import Unreachable, patiently
from lab.store.queue import MAX_DELIVERIES, Message

T = TypeVar("T")
FAILURES = (exceptions.AMQPError, AMQPConnectorException, OSError)


def parameters_of(url: str) -> pika.URLParameters:
    # A password with a bare slash would be taken for a host and port, and then shown as one.
    with suppress(ValueError, TypeError):
        scheme, _, rest = url.partition("://")
        if scheme in ("amqp", "amqps") and not set("/?#") & set(rest.rpartition("@")[0]):
            parameters = pika.URLParameters(url)
            # No heartbeat can be sent during a long job, so TCP's own probes watch the connection.
            parameters.heartbeat = 0
            parameters.tcp_options = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
            parameters.blocked_connection_timeout = 60  # a broker short of memory or disk stops reading
            return parameters
    raise StoreError("a broker's URL looks like amqp://user:password@host:5672/vhost, with the password %-encoded")


def hang_up(connection: pika.BlockingConnection) -> None:
    with suppress(*FAILURES):
        connection.close()


class Broker:
    """A message is leased until its connection ends, or for the broker's `consumer_timeout`."""

    def __init__(self, url: str, name: str) -> None:
        self.name, self.dead_letters = name, f"{name}.dead"
        self._parameters = parameters_of(url)
        self._channel: BlockingChannel | None = None
        self._leases: dict[str, int] = {}
        self._hang_up: Callable[[], object] = lambda: None
        self._request(lambda _: None)

    def send(self, work: str) -> None:
        durable = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
        self._repeated(lambda channel: channel.basic_publish("", self.name, work.encode(), durable, mandatory=True))

    def receive(self) -> Message | None:
        delivery, _, body = self._repeated(lambda channel: channel.basic_get(self.name))
        if delivery is None or body is None or delivery.delivery_tag is None:
            return None
        message = Message(body.decode(errors="replace"), secrets.token_hex(8))
        self._leases[message.token] = delivery.delivery_tag
        return message

    def acknowledge(self, message: Message) -> None:
        self._settle(message, BlockingChannel.basic_ack)

    def fail(self, message: Message) -> None:
        self._settle(message, BlockingChannel.basic_reject)

    def close(self) -> None:
        """Give back every message that is still leased."""
        self._hang_up()
        self._channel = None
        self._leases.clear()  # on another channel, the same tags would name other messages

    def _settle(self, message: Message, answer: Callable[[BlockingChannel, int], None]) -> None:
        """If the lease has ended, the message is on its way back, and the ledger will know it for a repeat."""
        if tag := self._leases.pop(message.token, None):
            with suppress(Unreachable):
                self._request(lambda channel: answer(channel, tag))

    def _repeated(self, request: Callable[[BlockingChannel], T]) -> T:
        return patiently(lambda: self._request(request))

    def _request(self, request: Callable[[BlockingChannel], T]) -> T:
        try:
            self._channel = self._channel or self._open()
            return request(self._channel)
        except FAILURES as error:
            self.close()
            place = f"{self._parameters.host}:{self._parameters.port}"
            raise Unreachable(f"the broker at {place} failed: {error!r}. Repeating the call is safe.") from None

    def _open(self) -> BlockingChannel:
        connection = pika.BlockingConnection(self._parameters)
        self._hang_up = weakref.finalize(self, hang_up, connection)
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare(self.dead_letters, durable=True, arguments={"x-queue-type": "quorum"})
        arguments = {
            "x-queue-type": "quorum",
            "x-delivery-limit": MAX_DELIVERIES - 1,  # it counts returns, not deliveries
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.dead_letters,
        }
        channel.queue_declare(self.name, durable=True, arguments=arguments)
        return channel
