"""What Dask workers do, done here in one process and in a chosen order. Results must be those of a plain ingest."""

import random

import pytest

from lab import Store
from lab.cluster import speculation
from lab.pipeline import ingest
from lab.pipeline.intake.receive import Delivery, receive
from lab.pipeline.settling import signs
from lab.pipeline.settling.settle import Settler


def speculated(store, contract, paths):
    """A case for each file, all compared before the first is decided."""
    context = store.context
    started = [receive(context, contract, Delivery(path), None, "start") for path in paths]
    read = [speculation.read(context, each) for each in started]
    compared = [speculation.compare(context, each, read[n], read[:n]) for n, each in enumerate(started)]
    return [
        speculation.SpeculatedCase(
            context, each, contract, speculation.ReusingInterpreter(context, contract, done), done.reading
        )
        for each, done in zip(started, compared, strict=True)
    ]


def everything(store):
    batches = store.batches("pay")
    about = [table(batch).rows() for batch in batches["batch"] for table in (store.problems, store.checks)]
    counts = batches.select("batch", "status", "accepted", "duplicates", "invalid", "conflicts")
    return [counts.rows(), store.receipts("pay").rows(), store.totals("pay").rows(), about]


TERMS = {
    "tolerant": {"policy": 'max_invalid = "100%"'},
    "some refused": {"policy": "max_invalid = 1"},
    "groups": {"policy": 'max_invalid = "100%"', "more": '[[groups]]\nby = ["account"]'},
    "no key": {"key": False, "policy": 'overlap = "duplicate"\nmax_invalid = 1'},
    "no key, held": {"key": False, "policy": "max_invalid = 1"},
    "no key, all new": {"key": False, "policy": 'overlap = "new"\nmax_invalid = 1'},
    "changes": {"top": 'mode = "changes"', "policy": "max_invalid = 1"},
    "window": {"top": 'mode = "window"', "more": '[window]\ncolumn = "day"', "policy": 'max_invalid = "100%"'},
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("terms", TERMS)
def test_speculated_batches_end_as_plain_ones_do(desk, tmp_path, terms, seed):
    contract, draw = desk.declare(**TERMS[terms]), random.Random(f"{terms}{seed}")

    def row():
        number = draw.randrange(12)
        return f"{number},{'ABCD'[number % 4]},{draw.choice([1] * 8 + [2, 'x'])}"

    paths = [desk.save(*(row() for _ in range(draw.randint(1, 6)))) for _ in range(7)]
    paths.insert(5, desk.save(*paths[2].read_text().splitlines()[1:], end="\r\n"))
    alone = Store(tmp_path / "alone")
    alone.ingest_all(contract, paths)
    for some in (paths[:2], paths[2:]):
        for case in speculated(desk.store, contract, some):
            ingest.judge(case)
    assert everything(desk.store) == everything(alone)


@pytest.mark.parametrize("key", [True, False])
def test_the_caller_reads_no_record_of_files_that_overlap_history_and_each_other(desk, monkeypatch, key):
    contract = desk.declare(key=key, policy="" if key else 'overlap = "duplicate"')
    desk.send("1,A,1", "2,A,2")
    paths = [desk.save("2,A,2", "3,A,4", "4,A,8"), desk.save("2,A,2", "3,A,4", "5,A,16", "6,A,32")]
    cases = speculated(desk.store, contract, paths)
    monkeypatch.delattr(Settler, "settle")
    monkeypatch.delattr(signs, "cut_short")
    monkeypatch.delattr("lab.pipeline.settling.versions.Interpreter.part")
    assert [ingest.judge(case).duplicates for case in cases] == [1, 2]
    assert desk.totals() == {"A": 63}


def test_a_speculation_is_dropped_if_another_writer_changes_history_meanwhile(desk, who):
    first = desk.send("1,A,1", "2,A,2")
    (case,) = speculated(desk.store, desk.contract, [desk.save("2,A,2", "3,A,4")])
    desk.store.withdraw(first.batch, **who)
    assert ingest.judge(case).accepted == 2
    (case,) = speculated(desk.store, desk.contract, [desk.save("4,A,8", "5,A,16")])
    desk.send("5,A,16")
    assert (ingest.judge(case).accepted, desk.totals()) == (1, {"A": 30})


def test_a_file_that_continues_one_just_ahead_of_it_is_held(desk):
    contract = desk.declare(key=False, policy='overlap = "duplicate"')
    whole = desk.save("1,2026-01-15,A,1", "2,2026-01-15,A,25", header="id,day,account,amount")
    (cut := desk.folder / "cut.csv").write_bytes(whole.read_bytes()[:-2])
    outcomes = [ingest.judge(case) for case in speculated(desk.store, contract, [cut, whole])]
    assert ([each.status for each in outcomes], "cut short" in outcomes[1].reasons[0]) == (["applied", "held"], True)
