import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from poor_link import PoorLink

from lab import Damaged, Store, StoreError


def remote(store):
    from obstore.store import from_url

    return from_url(store.context.files.blobs.url)


def local_copies():
    from lab.cluster import downloads

    gc.collect()
    return list(downloads.temporary().parent.iterdir())


def test_a_large_blob_travels_in_pieces_and_an_empty_one_whole(services, kind, monkeypatch):
    monkeypatch.setattr("lab.cluster.objects.PIECE_BYTES", 5 << 20)
    store = Store(services.location(kind))
    for content in (b"", os.urandom(11 << 20)):
        name = store.context.files.put(content)
        tag = remote(store).head(f"files/{name}")["e_tag"]
        assert store.context.files.put(content) == name
        assert remote(store).head(f"files/{name}")["e_tag"] == tag
        assert store.context.files.read(name) == content
    assert kind == "az" or tag.endswith('-3"')  # S3 counts the parts there


def test_a_blob_replaced_during_a_read_is_never_returned_as_a_mixture(services, kind, monkeypatch):
    import obstore

    store = Store(services.location(kind))
    name, get = store.context.files.put(b"a" * 30), obstore.get
    monkeypatch.setattr("lab.cluster.objects.PIECE_BYTES", 10)
    monkeypatch.setattr("lab.cluster.objects.BULK_BYTES", 10)
    replacements = [b"b" * 30]

    def meddling(client, key, options=None):
        if options and options["range"][0] and replacements:
            obstore.put(client, key, replacements.pop())
        return get(client, key, options=options)

    monkeypatch.setattr(obstore, "get", meddling)
    assert store.context.files.blobs.fetch(name).read_bytes() == b"b" * 30


def test_a_listing_goes_past_its_first_page(services):
    store = Store(services.location("s3"))
    bucket = remote(store)
    for number in range(1003):
        bucket.put(f"files/{number:064}", b"")
    assert store.orphans().height == 1003


def test_deleting_passes_over_a_blob_that_is_gone(services, kind):
    files = Store(services.location(kind)).context.files
    files.blobs.delete(["0" * 64, files.put(b"a")])
    assert list(files.blobs.listing()) == []


def test_a_file_replaced_or_removed_after_it_was_read_is_still_noticed(services, kind, corpus):
    store = Store(services.location(kind))
    store.ingest_all(*corpus)
    store.records("adjustments")
    first, second, _ = (reading.segments[0].file for reading in store.context.state.readings.values())
    remote(store).put(f"files/{first}", remote(store).get(f"files/{second}").bytes())
    remote(store).delete(f"files/{second}")
    with pytest.raises(Damaged, match="does not match"):
        store.records("adjustments")
    assert dict(store.check().select("damaged", "problem").rows()) == {
        first: "does not match its SHA-256",
        second: "is missing",
    }


def test_local_copies_are_private_and_last_no_longer_than_their_use(services, corpus):
    contract, paths = corpus
    location = services.location()
    accepted = Store(location).ingest(contract, paths[0]).accepted
    assert Store(location).explain("adjustments", {"period": "2026-01"}, raw=True, prove=True).proved
    assert local_copies() == []
    connection = Store(location).connect()
    assert local_copies()[0].parent.stat().st_mode & 0o077 == 0
    assert connection.sql("SELECT count(amount) FROM records").pl().item() == accepted
    del connection
    assert local_copies() == []


def test_copies_left_by_a_killed_process_are_removed_and_a_living_ones_are_not(tmp_path, monkeypatch):
    from lab.cluster import downloads

    script = "from lab.cluster import downloads; p = downloads.temporary(); p.touch(); print(p, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as child:
        copy = Path(child.stdout.readline().strip())
        downloads.remove_abandoned()
        assert copy.exists()
        child.send_signal(signal.SIGKILL)
        child.wait()
    downloads.remove_abandoned()
    assert list(tmp_path.iterdir()) == []


def test_two_ledgers_cannot_share_a_prefix(services, kind):
    first, second = services.location(kind), services.location(kind)
    Store(first)
    with pytest.raises(StoreError, match="files of another store"):
        Store(second.partition("&")[0] + "&" + first.partition("&")[2])
    assert Store(second).commit == 0


def test_a_process_that_reaches_other_files_than_the_stores_changes_nothing(services, corpus):
    location = services.location()
    remote(Store(location)).put("owner", b"another")
    for call in (lambda store: store.ingest_all(*corpus), lambda store: store.sweep(older_than=timedelta(0))):
        with pytest.raises(StoreError, match="does not hold this store's files"):
            call(Store(location))
    assert Store(location).commit == 0


def test_a_missing_bucket_is_named(services, kind):
    with pytest.raises(StoreError, match="does not exist"):
        Store(services.location(kind).replace("://lab/", "://absent/"))


def test_a_short_outage_is_waited_out(services, corpus, monkeypatch):
    location = services.location("s3")
    with PoorLink(services.ports["s3"]) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.port}")
        store = Store(location)
        link.cut = True
        threading.Timer(1, setattr, (link, "cut", False)).start()
        assert store.ingest(corpus[0], corpus[1][0]).status == "applied"
        assert link.fired


def test_a_transfer_may_outlast_the_time_limit_of_a_request(services, monkeypatch):
    """Three seconds stand for obstore's thirty, so this is 32 MiB over a link of 5 Mbit/s."""
    location, content = services.location("s3"), os.urandom(32 << 20)
    with PoorLink(services.ports["s3"], bytes_per_s=10 * 5e6 / 8) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.port}")
        monkeypatch.setenv("AWS_TIMEOUT", "3s")
        monkeypatch.setenv("LAB_PATIENCE_S", "0")
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="failed"):
            patch.setattr("lab.cluster.objects.BULK_S", 3)
            Store(location).context.files.put(content)
        files = Store(location).context.files
        assert files.read(files.put(content)) == content


def test_racing_creators_make_one_store(services):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(Store, [services.location()] * 4))
    assert len({store.context.storage.identity for store in stores}) == 1


def test_a_query_keeps_its_copies_of_remote_files_until_it_has_run(services, corpus):
    store = Store(services.location("s3"))
    store.ingest_all(*corpus)
    (feed,) = store.feeds()
    made = store.calculate("counted", sql=f"SELECT count(*) AS n FROM {feed}")
    assert made.output()["n"].item() == store.records(feed).height == made.explain({}, prove=True).records.height
