import json
from datetime import UTC, datetime

import pytest

from lab import Damaged, Refused, Store
from lab.cli import main

WHO = {"actor": "reviewer", "reason": "asked to"}


@pytest.fixture
def source(tmp_path, corpus):
    embedded = Store(tmp_path / "source")
    embedded.ingest_all(*corpus)
    return embedded


def explained(store, **choice):
    periods = store.totals("adjustments", **choice)["period"].unique().sort()[:5]
    answers = (vars(store.explain("adjustments", {"period": period}, raw=True, **choice)) for period in periods)
    return [answer | {"records": answer["records"].to_dicts()} for answer in answers]


def test_a_copy_gives_every_explanation_unchanged_and_takes_further_deliveries(source, location, corpus, capsys):
    contract, paths = corpus
    earlier = source.commit
    source.withdraw(source.batches("adjustments")["batch"][0], **WHO)
    source.replay(contract, "v2")
    assert main(["copy", str(location), "--store", source.location, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["commits_copied"] == source.commit
    copy = Store(location, create=False)
    for choice in ({}, {"version": "v1"}, {"as_of": earlier}):
        assert explained(copy, **choice) == explained(source, **choice) != []
    assert copy.attempts("adjustments").equals(source.attempts("adjustments"))
    assert copy.check().is_empty() and copy.orphans().is_empty()
    assert copy.ingest(contract, paths[1]).status == "duplicate"


def test_copying_again_catches_up_with_a_purge(source, location):
    source.copy(location)
    artifacts = set(source.batches("adjustments")["artifact"])
    source.purge("adjustments", before=datetime.now(UTC), **WHO)
    assert source.copy(location).commit == source.commit
    copy = Store(location)
    assert not artifacts & {blob.name for blob in copy.context.files.blobs.listing()}
    assert copy.check().is_empty() and copy.totals("adjustments").equals(source.totals("adjustments"))
    again = source.copy(location)
    assert (again.commits_copied, again.files_copied) == (0, 0)


def test_a_store_with_other_commits_is_not_overwritten(source, store, corpus):
    store.ingest(corpus[0], corpus[1][2])
    before = store.commit
    with pytest.raises(Refused, match="has commits that this store does not"):
        source.copy(store.location)
    assert store.commit == before and store.orphans().is_empty()


def test_damage_stops_a_copy_before_any_commit_arrives(source, store):
    source.context.files.blobs.fetch(max(source.context.state.named())).unlink()
    with pytest.raises(Damaged):
        source.copy(store.location)
    assert store.commit == 0
