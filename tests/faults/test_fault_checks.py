"""The checks, on histories written out in full."""

import pytest

from lab.errors import LabError
from lab.trials.faults import timeline, verdict
from lab.trials.faults.checks import judge, untested
from lab.trials.faults.history import Happening, History, Output, Readout, Workload
from lab.trials.faults.schedule import parse

A, B1, B2 = (5, "A", 10), (1, "A", 3), (2, "B", 4)
CHANGED, CORRECTED = (5, "A", 999), (5, "A", 11)
FILES = Workload(
    {"a": [A], "copy": [A], "b": [B1, B2], "c": [A, B2], "contested": [CHANGED, B1], "corrected": [CORRECTED]}
)
KILLED = "deliver a; deliver b kill@3"


def history(schedule, *entries, promises=("kill", "order", "repeat")):
    return History("mine", "written", schedule, 0, list(promises), FILES, list(entries))


def saved(*histories):
    return verdict.raw(histories)


def answered(number, reply="applied"):
    return Happening(number, "start"), Happening(number, "reply", reply)


def killed(number, worked=0):
    return (
        Happening(number, "start"),
        Happening(number, "fault", "before fsync"),
        Happening(number, "death", worked=worked),
    )


def reading(number, events, totals=None, receipts=None, **more):
    return Happening(number, "reading", reading=Readout({"v1": Output(events, totals, receipts)}, **more))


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
        (reading(2, [A, (9, "A", 1)]), "events"),
        (reading(2, [A], {"A": 20}), "totals"),
        (reading(2, [A], {"A": 10, "B": 0}), "totals"),
        (reading(2, [A], receipts=[(5, "a.csv", 2)]), "lineage"),
        (reading(2, [A], receipts=[]), "lineage"),
        (reading(2, [A], attempts=["a.csv"]), "attempts"),
        (reading(2, [A], exports=[Output([A])]), "whole"),
        (Happening(2, "unreadable", "locked"), "recovers"),
    ],
)
def test_each_wrong_reading_fails_its_own_check(last, check):
    assert failed(history(KILLED, *answered(0), *killed(1, worked=1), last)) == [check]


def test_what_a_reader_has_seen_cannot_vanish():
    entries = *answered(0), *killed(1), reading(2, [A, B1, B2]), reading(3, [A])
    assert failed(history(f"{KILLED}; read", *entries)) == ["kept"]


def test_a_past_result_must_not_change():
    now = reading(1, [A], {"A": 10}, mark=4)
    then = Happening(1, "recalled", reading=Readout({"v1": Output([], {"A": 11})}, mark=4))
    assert failed(history("deliver a", *answered(0), now, then)) == ["versions"]


@pytest.mark.parametrize(
    ("last", "recalled", "problems"),
    [("purge a", {"A": 3, "B": 4}, []), ("purge a", {"A": 3}, ["versions"]), ("sweep", {"A": 3, "B": 4}, ["versions"])],
)
def test_a_past_result_may_lose_just_a_batch_that_was_both_withdrawn_and_purged(last, recalled, problems):
    entries = *answered(0), *answered(1), reading(2, [A, B1, B2], {"A": 13, "B": 4}, mark=4)
    entries += *answered(3, "done"), *answered(4, "done"), reading(5, [B1, B2])
    then = Happening(5, "recalled", reading=Readout({"v1": Output([], recalled)}, mark=4))
    assert failed(history(f"deliver a; deliver b; read; withdraw a; {last}", *entries, then)) == problems


def test_purged_bytes_must_be_gone():
    entries = *answered(0), *answered(1, "done"), reading(2, [], {"A": 10}, retained=["a.csv"])
    assert failed(history("deliver a; purge a", *entries)) == ["purged"]


def test_an_audit_must_find_a_flipped_bit_and_nothing_else():
    missed = *answered(0), Happening(1, "fault", "bit 1 of byte 2"), *answered(2, "sound"), reading(3, [A])
    assert failed(history("deliver a; damage segments flip@0; audit", *missed)) == ["damage"]
    assert failed(history("deliver a; audit", *answered(0), *answered(1, "a file"), reading(2, [A]))) == ["damage"]


def test_an_empty_history_and_a_fault_that_did_not_fire_are_unknown():
    assert judge(history("deliver a")).verdict == "unknown"
    assert judge(history(KILLED, *answered(0), *answered(1), reading(2, [A, B1, B2]))).verdict == "unknown"


def test_a_trial_that_was_not_fully_seen_convicts_nobody():
    entries = *answered(0), reading(1, []), Happening(1, "blind", "/proc is not mounted")
    assert timeline.conclusion(history("deliver a", *entries)) == "unknown: /proc is not mounted"


def test_damage_that_makes_a_store_unreadable_is_neither_a_pass_nor_a_failure():
    entries = *answered(0), Happening(1, "fault", "bit 1 of byte 2"), Happening(2, "unreadable", "bad checksum")
    assert judge(history("deliver a; damage db flip@0", *entries)).verdict == "detected"


def test_a_lost_acknowledgement_covers_its_retry_and_no_other_repeat():
    lost = Happening(0, "start"), Happening(0, "fault", "before acknowledgement"), Happening(0, "death")
    promises = ["acknowledgement"]
    retry = history("deliver a kill@ack; deliver a", *lost, *answered(1), reading(2, [A, A]), promises=promises)
    repeat = history("deliver a; deliver a", *answered(0), *answered(1), reading(2, [A, A]), promises=promises)
    assert [judge(each).breaks_promise for each in (retry, repeat)] == [True, False]


def test_a_promise_is_untested_until_a_trial_could_have_broken_it():
    fired = history(KILLED, *answered(0), *killed(1), reading(2, [A]))
    missed = history(KILLED, *answered(0), *answered(1), reading(2, [A, B1, B2]))
    assert [untested(["kill", "power"], [judge(each)]) for each in (fired, missed)] == [["power"], ["kill", "power"]]


@pytest.mark.parametrize(
    ("schedule", "right", "wrong"),
    [
        ("deliver a; deliver copy; withdraw a", [], [A]),
        ("deliver a; deliver copy; supersede a", [CORRECTED], [A]),
        ("deliver a; deliver c; withdraw a", [A, B2], [B2]),
        ("deliver a; deliver c; supersede a", [CORRECTED, B2], [A, B2]),
        ("deliver a; deliver contested; withdraw a", [B1], [CHANGED, B1]),
        ("deliver a; deliver contested; supersede a", [CORRECTED, B1], [CHANGED, B1]),
    ],
)
def test_a_correction_has_one_right_result(schedule, right, wrong):
    entries = *answered(0), *answered(1), *answered(2, "done" if "withdraw" in schedule else "applied")
    verdicts = [judge(history(schedule, *entries, reading(3, events))).verdict for events in (right, wrong)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(
    ("reply", "events", "found"),
    [("refused", [A, B2], "pass"), ("applied", [CORRECTED, B2], "fail"), ("refused", [CORRECTED, B2], "fail")],
)
def test_a_correction_may_not_change_what_an_earlier_file_delivered(reply, events, found):
    entries = *answered(0), *answered(1), *answered(2, reply), reading(3, events)
    assert judge(history("deliver c; deliver a; supersede a", *entries)).verdict == found


def test_a_broken_promise_is_kept_apart_from_one_never_made():
    entries = *answered(0), *killed(1), reading(2, [])
    cells = [
        verdict.by_fault(verdict.judged(*saved(history(KILLED, *entries, promises=promises))), ["mine", "absent"])
        .filter(fault="SIGKILL")
        .row(0)[1:]
        for promises in (("kill", "order"), ("order",))
    ]
    assert cells == [("fail: broke a promise in 1 of 1", "not run"), ("never promised: failed 1 of 1", "not run")]


def test_a_pack_judges_saved_histories_again():
    good, bad = (history(KILLED, *answered(0), *killed(1), reading(2, events)) for events in ([A], []))
    assert saved(good, bad).trials["verdict"].to_list() == ["pass", "fail"]
    assert verdict.withstood(*saved(good))[0] is True
    assert verdict.withstood(*saved(good), at_least=2)[0] is None
    held, _, offending = verdict.withstood(*saved(good, bad))
    assert (held, offending["replay"].to_list()) == (False, [f"lab trial mine '{KILLED}' --seed 0"])
    assert [verdict.convicted(*saved(h), subjects=["mine"])[0] for h in (good, bad)] == [False, True]
    assert verdict.covered(*saved(good))[0] is None


def test_a_verdict_or_a_matrix_that_flatters_its_histories_is_caught():
    good, bad = (saved(history(KILLED, *answered(0), *killed(1), reading(2, e))) for e in ([A], []))
    found = verdict.judged(*good)
    matrices = verdict.by_fault(found, ["mine"]), verdict.by_question(found, ["mine"])
    assert [verdict.tabulated(*tables, *matrices)[0] for tables in (good, bad)] == [True, False]
    with pytest.raises(LabError, match="is saved as pass, and its history gives fail"):
        verdict.judged(bad.trials.with_columns(verdict=good.trials["verdict"]), bad.contents)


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
