from contextlib import closing

import pytest
from waiting import until

from lab import LabError, Store, StoreError
from lab.store.queue import MAX_DELIVERIES


@pytest.fixture
def queue(services):
    with closing(Store(services.location()).broker(services.broker())) as opened:
        yield opened


def next_of(queue):
    found = []
    until(lambda: found.append(queue.receive()) or found[-1])
    return found[-1]


def test_a_message_that_keeps_failing_becomes_a_dead_letter(services, queue):
    import pika

    queue.send("job")
    for _ in range(MAX_DELIVERIES):
        queue.fail(next_of(queue))
    with pika.Connection(pika.URLParameters(services.broker())) as connection:
        channel = connection.channel()
        until(lambda: channel.basic_get(queue.dead_letters, auto_ack=True)[2] == b"job")
    assert queue.receive() is None


def test_a_late_acknowledgement_settles_no_other_message(queue):
    queue.send("job")
    late = next_of(queue)
    queue.close()
    assert next_of(queue).work == "job"
    queue.acknowledge(late)
    queue.close()
    queue.acknowledge(next_of(queue))
    queue.close()
    assert queue.receive() is None


def test_a_worker_outlives_a_channel_that_the_broker_closed(queue):
    """As the broker does after `consumer_timeout`, with the same 406. Here the cause is an unknown tag."""
    queue.send("job")
    slow = next_of(queue)
    queue._channel.basic_ack(999)
    queue.acknowledge(slow)
    assert next_of(queue).work == "job"


def test_a_message_that_finds_no_queue_is_sent_again(queue):
    queue._channel.queue_delete(queue.name)
    queue.send("job")
    assert next_of(queue).work == "job"


@pytest.mark.parametrize("waiting", [[], ["old"]])
def test_a_queue_that_does_not_answer_is_made_anew_only_if_it_is_empty(queue, waiting, monkeypatch, caplog):
    def unanswered(_):
        raise TimeoutError

    for work in waiting:
        queue.send(work)
    monkeypatch.setattr(queue._channel, "basic_get", unanswered)
    message = queue.receive()
    assert ([message.work] if message else [], "made anew" in caplog.text) == (waiting, not waiting)


def test_stores_do_not_hear_each_other(services, queue, tmp_path):
    queue.send("job")
    other = Store(tmp_path / "store")
    assert other.broker(services.broker()).receive() is None


def test_a_message_for_no_job_stops_no_other(services, corpus):
    store = Store(services.location())
    with closing(store.broker(services.broker())) as queue:
        queue.send("nonsense")
        store.submit(corpus[0], corpus[1][0])
        store.dispatch(queue)
        with pytest.raises(LabError, match="no job 'nonsense'"):
            store.work(queue)
    assert store.batches("adjustments")["status"].to_list() == ["applied"]


def test_a_malformed_url_is_refused_without_being_repeated(services):
    url = services.broker().replace("amqp://lab:", "amqp://127.0.0.1:hunter/")
    with pytest.raises(StoreError, match="looks like") as refusal:
        Store(services.location()).broker(url)
    assert "hunter" not in str(refusal.value)
