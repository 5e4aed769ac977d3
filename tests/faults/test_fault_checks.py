"""The checks, on histories written out in full."""

import pytest

from lab.errors import LabError
from lab.trials.faults import verdict
from lab.trials.faults.checks import judge
from lab.trials.faults.history import Entry, History, Reading, View
from lab.trials.faults.schedule import parse
from lab.trials.faults.workload import HEADER, Row

A, B1, B2 = Row(5, "A", 10), Row(1, "A", 3), Row(2, "B", 4)
FILES = {
    f"{name}.csv": HEADER + "".join(f"{i},{account},{amount},EUR,2026-01-15T10:20:30Z\n" for i, account, amount in rows)
    for name, rows in {"a": [A], "b": [B1, B2]}.items()
}
KILLED = "deliver a; deliver b kill@3"


def history(schedule, *entries, promises=("kill", "order", "repeat")):
    return History("mine", "written", schedule, 0, list(promises), FILES, list(entries))


def answered(number, reply="applied"):
    return Entry(number, "start"), Entry(number, "reply", reply)


def killed(number, worked=0):
    return Entry(number, "start"), Entry(number, "fault", "after commit"), Entry(number, "death", worked=worked)


def reading(number, events, totals=None, receipts=None, **more):
    return Entry(number, "reading", reading=Reading({"v1": View(events, totals, receipts)}, **more))


def failed(history):
    return [problem.check for problem in judge(history).problems]


@pytest.mark.parametrize("events", [[A], [A, B1, B2]])
def test_a_killed_delivery_may_be_all_there_or_not_at_all(events):
    assert judge(history(KILLED, *answered(0), *killed(1), reading(2, events))).verdict == "pass"


@pytest.mark.parametrize(
    ("last", "check"),
    [
        (reading(2, []), "kept"),
        (reading(2, [A, B1]), "whole"),
        (reading(2, [A, A]), "events"),
        (reading(2, [A, Row(9, "A", 1)]), "events"),
        (reading(2, [A], {"A": 20}), "totals"),
        (reading(2, [A], {"A": 10, "B": 0}), "totals"),
        (reading(2, [A], receipts=[(5, "a.csv", 2)]), "lineage"),
        (reading(2, [A], receipts=[]), "lineage"),
        (reading(2, [A], attempts=["a.csv"]), "attempts"),
        (reading(2, [A], exports=[View([A])]), "whole"),
        (Entry(2, "unreadable", "locked"), "recovers"),
    ],
)
def test_each_wrong_reading_fails_its_own_check(last, check):
    assert failed(history(KILLED, *answered(0), *killed(1, worked=1), last)) == [check]


def test_what_a_reader_has_seen_cannot_vanish():
    entries = *answered(0), *killed(1), reading(2, [A, B1, B2]), reading(3, [A])
    assert failed(history(f"{KILLED}; read", *entries)) == ["kept"]


def test_a_past_result_must_not_change():
    now = reading(1, [A], {"A": 10}, mark=4)
    then = Entry(1, "recalled", reading=Reading({"v1": View([], {"A": 11})}, mark=4))
    assert failed(history("deliver a", *answered(0), now, then)) == ["versions"]


def test_purged_bytes_must_be_gone():
    entries = *answered(0), *answered(1, "done"), reading(2, [], {"A": 10}, retained=["a.csv"])
    assert failed(history("deliver a; purge a", *entries)) == ["purged"]


def test_an_audit_must_find_a_flipped_bit_and_nothing_else():
    missed = *answered(0), Entry(1, "fault", "bit 1 of byte 2"), *answered(2, "sound"), reading(3, [A])
    assert failed(history("deliver a; damage segments flip@0; audit", *missed)) == ["damage"]
    assert failed(history("deliver a; audit", *answered(0), *answered(1, "a file"), reading(2, [A]))) == ["damage"]


def test_an_empty_history_and_a_fault_that_did_not_fire_are_unknown():
    assert judge(history("deliver a")).verdict == "unknown"
    assert judge(history(KILLED, *answered(0), *answered(1), reading(2, [A, B1, B2]))).verdict == "unknown"


def test_a_broken_promise_is_kept_apart_from_one_never_made():
    entries = *answered(0), *killed(1), reading(2, [])
    cells = [
        verdict.by_fault(verdict.raw([history(KILLED, *entries, promises=promises)]), ["mine", "absent"])
        .filter(fault="SIGKILL")
        .row(0)[1:]
        for promises in (("kill", "order"), ("order",))
    ]
    assert cells == [("fail: broke a promise in 1 of 1", "not run"), ("never promised: failed 1 of 1", "not run")]


def test_a_pack_judges_saved_histories_again():
    good, bad = (history(KILLED, *answered(0), *killed(1), reading(2, events)) for events in ([A], []))
    assert verdict.histories(verdict.raw([good, bad])) == [good, bad]
    assert verdict.withstood(verdict.raw([good]))[0] is True
    assert verdict.withstood(verdict.raw([good]), at_least=2)[0] is None
    held, _, offending = verdict.withstood(verdict.raw([good, bad]))
    assert (held, offending["replay"].to_list()) == (False, [f"lab trial mine '{KILLED}' --seed 0"])
    assert [verdict.convicted(verdict.raw([h]), subjects=["mine"])[0] for h in (good, bad)] == [False, True]
    assert verdict.covered(verdict.raw([good]))[0] is None


def test_a_matrix_that_flatters_its_histories_is_caught():
    good, bad = (verdict.raw([history(KILLED, *answered(0), *killed(1), reading(2, e))]) for e in ([A], []))
    matrices = verdict.by_fault(good, ["mine"]), verdict.by_question(good, ["mine"])
    assert [verdict.tabulated(table, *matrices)[0] for table in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ; ", "empty"),
        ("delivr a", "deliver"),
        ("deliver z", "expected a file"),
        ("deliver a kill", "what follows @"),
        ("deliver a flip@1", "fits deliver"),
        ("deliver a kill@1 eio@2", "one fault"),
        ("read kill@1", "takes no fault"),
        ("deliver a quota@99999999999999999999999", "what follows @"),
    ],
)
def test_a_wrong_schedule_is_refused_with_its_cause(text, cause):
    with pytest.raises(LabError, match=cause):
        parse(text)
