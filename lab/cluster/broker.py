"""Notifications through RabbitMQ: a quorum queue, publisher confirms, manual acknowledgement and dead letters."""

import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.spec import Basic

from lab.errors import StoreError
from lab.store.queue import MAX_DELIVERIES, Message
from lab.store.retrying import Unreachable, retried
from lab.wording import notices

T = TypeVar("T")
CONFIRM_S = 10  # as long as pika waits for any other answer


def parameters_of(url: str) -> pika.URLParameters:
    # A password with a bare slash would be taken for a host and port, and then shown as one.
    with suppress(ValueError, TypeError):
        scheme, _, rest = url.partition("://")
        if scheme in ("amqp", "amqps") and not set("/?#") & set(rest.rpartition("@")[0]):
            parameters = pika.URLParameters(url)
            parameters.blocked_connection_timeout = 60  # a broker short of memory or disk stops reading
            return parameters
    raise StoreError("a broker's URL looks like amqp://user:password@host:5672/vhost, with the password %-encoded")


class Broker:
    """A message is leased until its connection ends, or for the broker's `consumer_timeout`.

    pika sends heartbeats from a thread of its own, so a long job does not end the connection.
    """

    def __init__(self, url: str, name: str) -> None:
        self.name, self.dead_letters = name, f"{name}.dead"
        self._parameters = parameters_of(url)
        self._channel: Channel | None = None
        self._leases: dict[str, int] = {}
        self._answers: SimpleQueue[object] = SimpleQueue()
        self._hang_up: Callable[[], object] = lambda: None
        self._timed_out = False
        self._request(lambda _: None)

    def send(self, work: str) -> None:
        durable = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)

        def publish(channel: Channel) -> None:
            channel.basic_publish("", self.name, work.encode(), durable, mandatory=True)
            # A message that found no queue is returned first, and then confirmed all the same.
            if not isinstance(answer := self._answers.get(timeout=CONFIRM_S), Basic.Ack):
                raise ConnectionError(f"it answered a message with {type(answer).__name__}")

        self._repeated(publish)

    def receive(self) -> Message | None:
        delivery, _, body = self._repeated(lambda channel: channel.basic_get(self.name))
        if delivery is None or body is None or delivery.delivery_tag is None:
            return None
        message = Message(body.decode(errors="replace"), secrets.token_hex(8))
        self._leases[message.token] = delivery.delivery_tag
        return message

    def acknowledge(self, message: Message) -> None:
        self._settle(message, Channel.basic_ack)

    def fail(self, message: Message) -> None:
        self._settle(message, Channel.basic_reject)

    def close(self) -> None:
        """Give back every message that is still leased."""
        self._hang_up()
        self._channel = None
        self._leases.clear()  # on another channel, the same tags would name other messages

    def _settle(self, message: Message, answer: Callable[[Channel, int], None]) -> None:
        """If the lease has ended, the message is on its way back, and the ledger will know it for a repeat."""
        if tag := self._leases.pop(message.token, None):
            with suppress(Unreachable):
                self._request(lambda channel: answer(channel, tag))

    def _repeated(self, request: Callable[[Channel], T]) -> T:
        return retried(lambda: self._request(request))

    def _request(self, request: Callable[[Channel], T]) -> T:
        try:
            self._channel = self._channel or self._open()
            return request(self._channel)
        except Exception as error:  # pika raises whatever ended the connection
            self._timed_out |= self._channel is not None and isinstance(error, TimeoutError | Empty)
            self.close()
            place = f"{self._parameters.host}:{self._parameters.port}"
            raise Unreachable(f"the broker at {place} failed: {error!r}. Repeating the call is safe.") from None

    def _open(self) -> Channel:
        connection = pika.Connection(self._parameters)
        self._hang_up = weakref.finalize(self, connection.abort)
        channel = connection.channel()
        answers = self._answers = SimpleQueue()
        channel.confirm_delivery(lambda frame: answers.put(frame.method))
        channel.add_on_return_callback(lambda _channel, method, *_: answers.put(method))
        channel.queue_declare(self.dead_letters, durable=True, arguments={"x-queue-type": "quorum"})
        arguments = {
            "x-queue-type": "quorum",
            "x-delivery-limit": MAX_DELIVERIES - 1,  # it counts returns, not deliveries
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.dead_letters,
        }
        declared = channel.queue_declare(self.name, durable=True, arguments=arguments)
        # RabbitMQ can come back from a crash with a queue that it lists as empty, and never starts.
        if self._timed_out and not declared.method.message_count:
            notices.warning("The queue %s does not answer, and is made anew. `lab recover` fills it again.", self.name)
            channel.queue_delete(self.name)
            channel.queue_declare(self.name, durable=True, arguments=arguments)
        self._timed_out = False
        return channel
