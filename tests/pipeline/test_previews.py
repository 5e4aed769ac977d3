import json
from decimal import Decimal

import pytest

from lab import Refused, Store
from lab.cli import main
from lab.pipeline.ingest import Authority, release


def reissued(desk):
    desk.declare(key=False)
    first = desk.store.ingest(desk.contract, desk.save("1,a,1000", "2,a,1500", name="march.csv"))
    return first, desk.store.ingest(desk.contract, desk.save("1,a,1000", "2,a,50", name="march.csv"))


def conflicting(desk):
    return desk.send("1,a,1000", "2,a,1500"), desk.send("1,a,1000", "2,a,50")


@pytest.mark.parametrize("refused", [reissued, conflicting])
def test_a_refused_correction_can_replace_the_earlier_file(desk, who, refused):
    first, second = refused(desk)
    assert second.refused
    for _ in range(2):
        assert desk.store.release(second.batch, supersedes=first.batch, **who).status == "applied"
    assert desk.totals() == {"a": 1050}
    assert desk.store.batch(first.batch).superseded_by.id == second.batch
    assert desk.store.batch(first.batch).withdrawal.actor == who["actor"]


@pytest.mark.embedded
@pytest.mark.parametrize(
    ("refused", "totals"), [(reissued, [1050, 2550, 3550, 2500, 2500]), (conflicting, [1050, 2500, 2500])]
)
def test_each_preview_is_what_its_action_then_gives_and_changes_nothing(desk, who, tmp_path, refused, totals):
    store, batch = desk.store, refused(desk)[1].batch
    before = store.commit, store.files()
    previews = store.preview(batch)
    assert (store.commit, store.files()) == before and store.batch(batch).waiting
    assert previews[0].label.startswith("Replace") and previews[-1].action == "discard"
    assert [preview.total for preview in previews] == totals
    for number, preview in enumerate(previews):
        store.copy(tmp_path / f"copy{number}")
        copy = Store(tmp_path / f"copy{number}")
        assert getattr(copy, preview.action)(batch, **preview.options, **who).status == preview.status
        assert copy.totals("pay").equals(preview.totals) and copy.records("pay").height == preview.records


def test_an_overlap_is_previewed_both_ways(desk):
    desk.declare(key=False)
    desk.send("1,a,1", "2,a,2")
    previews = desk.store.preview(desk.send("2,a,2", "3,a,4").batch)
    found = [(preview.options, preview.total) for preview in previews]
    assert found == [({"overlap": "duplicate"}, 7), ({"overlap": "new"}, 9), ({}, 3), ({}, 3)]


def test_conflicts_with_two_batches_suggest_neither(desk):
    desk.send("1,a,1")
    desk.send("2,a,2")
    assert [each.action for each in desk.store.preview(desk.send("1,a,5", "2,a,6").batch)] == ["retry", "discard"]


def test_replacing_waives_no_rejection(desk, who):
    first, second = desk.send("1,a,1"), desk.send("1,a,2", "2,a,many")
    assert desk.store.release(second.batch, supersedes=first.batch, **who).status == "rejected"
    assert desk.totals() == {"a": 1}
    desk.store.withdraw(first.batch, **who)
    with pytest.raises(Refused, match="nothing to supersede"):
        desk.store.release(second.batch, supersedes=first.batch, **who)


def test_a_preview_that_would_repeat_a_purge_deletes_nothing(desk, who):
    first, second = conflicting(desk)
    desk.store.purge("pay", batches=[first.batch], **who)
    files = desk.store.files()
    with desk.store.context.provisionally() as (trial, storage):
        assert release(trial, second.batch, Authority(**who), supersedes=first.batch).status == "applied"
        assert not storage.keep()
    assert desk.store.files() == files and desk.totals() == {"a": 2500}


@pytest.mark.embedded
def test_the_commands_preview_and_replace(desk, location, capsys):
    first, second = conflicting(desk)
    assert main(["preview", second.batch, "--json", "--store", str(location)]) == 0
    replace = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (replace["options"], Decimal(replace["total"])) == ({"supersedes": first.batch}, 1050)
    who = ["--actor", "a", "--reason", "r", "--store", str(location)]
    assert main(["release", second.batch, "--supersedes", first.batch, *who]) == 0
    assert desk.totals() == {"a": 1050}
    assert main(["preview", second.batch, "--store", str(location)]) == 1


def test_a_batch_whose_transformation_fails_can_still_be_discarded(desk):
    source = "def transform(records):\n    return records.map('m', n=pl.col('id').cast(pl.Int64))\n"
    desk.declare(more=f"[transform]\nsource = {json.dumps(source)}")
    retry, discard = desk.store.preview(desk.store.submit(desk.contract, desk.save("x,a,1")).batch)
    assert (retry.status, discard.status, discard.total) == ("received", "discarded", None) and retry.reasons
