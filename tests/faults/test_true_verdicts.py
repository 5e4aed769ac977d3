"""Pairs of pipelines that differ in one line, of which the bench must pass one and fail the other."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from lab.cli import main
from lab.trials.faults import adapter, campaign, checks, plans, runner, syscalls, trial, verdict
from lab.trials.faults.checks import judge
from lab.trials.faults.schedule import FAMILIES, Supply, parse

pytestmark = pytest.mark.usefixtures("watching")

OUTAGE = "deliver c power@0"
CLASSES = """
import csv, json
class Sound:
    promises = ("repeat", "reuse")
    number, text, memory = int, str, slice(None)
    def __init__(self, place):
        self.file = place / "deliveries"
    def deliveries(self):
        return json.loads(self.file.read_text()) if self.file.exists() else []
    def rows(self, file):
        rows = list(csv.reader(file.open(encoding="utf-8")))[1:]
        return [(self.number(row[0]), self.text(row[1]), self.number(row[2])) for row in rows]
    def deliver(self, file):
        known = {row[0] for _, rows in self.deliveries()[self.memory] for row in rows}
        new = {row[0]: row for row in self.rows(file) if row[0] not in known}
        self.file.write_text(json.dumps([*self.deliveries(), (file.name, list(new.values()))]))
        return "applied"
    def read(self):
        return {"versions": {"v1": {"events": [row for _, rows in self.deliveries() for row in rows]}}}
class Doubles(Sound):
    number = staticmethod(lambda cell: int(float(cell)))
class Ascii(Sound):
    text = staticmethod(lambda cell: cell.encode("ascii", "replace").decode())
class Both(Doubles, Ascii):
    pass
class Forgetful(Sound):
    memory = slice(-39, None)
class ByName(Sound):
    def rows(self, file):
        return [] if file.name in dict(self.deliveries()) else super().rows(file)
class Slow(Sound):
    def deliver(self, file):
        import time
        time.sleep(0.01)
        return super().deliver(file)
"""


@pytest.fixture
def pipeline(command):
    def subject(kinds, **more):
        start = [sys.executable, "-S", str(Path(__file__).with_name("pipelines.py")), kinds]
        return command([*start, "load"], list(FAMILIES), read=[*start, "show", "{place}"], **more)

    return subject


@pytest.fixture
def classes(tmp_path):
    (tmp_path / "mine.py").write_text(CLASSES)
    return f"{tmp_path}/mine.py"


def judged(subject, *texts):
    return [judge(history) for history in campaign.run(subject, map(parse, texts), map=map)]


def point(subject, name, nth=0):
    """The number of a point in the second delivery."""
    points = runner.perform(subject, parse("deliver a; deliver b"))[1].courses[1].points
    return [at for at, each in enumerate(points) if str(each).startswith(f"before {name}")][nth]


@pytest.mark.parametrize(
    ("saving", "found"),
    [
        *[(saving, "pass") for saving in ("all-through", "all-pages", "built-outside", "exchanged")],
        *[(saving, "fail") for saving in ("end-through", "one-page")],
    ],
)
def test_a_sync_keeps_only_its_own_range_wherever_the_file_was_built(pipeline, saving, found):
    assert judged(pipeline(f"flock+{saving}"), f"deliver a; deliver b; {OUTAGE}")[0].verdict == found


@pytest.mark.parametrize(("saving", "found"), [("written-again", "pass"), ("synced-again", "fail")])
def test_what_a_failed_sync_covered_must_be_written_again(pipeline, saving, found):
    subject = pipeline(f"flock+{saving}")
    (judgement,) = judged(subject, f"deliver a; deliver b eio@{point(subject, 'fsync draft')}; {OUTAGE}")
    assert (judgement.verdict, "whose sync failed" in str(judgement.causes)) == (found, found == "fail")


@pytest.mark.parametrize(
    ("locking", "found"),
    [*((locking, "pass") for locking in ("flock", "polled", "folder", "mapped")), ("shared", "fail")],
)
def test_a_pause_lasts_until_the_rival_waits_for_the_paused_writer(pipeline, locking, found):
    subject = pipeline(f"{locking}+synced")
    assert (
        judged(subject, f"deliver a; deliver b pause@{point(subject, 'rename')}; deliver c; wake")[0].verdict == found
    )


def test_a_pause_that_gives_way_without_proof_is_unknown(pipeline):
    (judgement,) = judged(pipeline("looked-for+synced", patience=0.3), "deliver a pause@3; deliver c; wake")
    assert (judgement.verdict, "a paused writer went on" in judgement.why) == ("unknown", True)


def test_a_reader_or_a_pause_that_meets_no_inner_point_has_tested_nothing(command):
    subject = command(["sh", "-c", "exit 1"], ["reader"])
    (history,) = campaign.run(subject, [parse("deliver a watch@all")])
    assert [entry.kind for entry in history.entries if entry.kind == "fault"] == []
    subject = command(["sh", "-c", "exit 65"], ["reader", "pause"])
    texts = "deliver invalid watch@all", "deliver invalid pause@ack; deliver invalid; wake"
    assert [judgement.verdict for judgement in judged(subject, *texts)] == ["unknown"] * 2


@pytest.mark.parametrize(
    ("name", "needs"),
    [("Sound", None), ("Doubles", "wide"), ("Ascii", "quoted"), ("Forgetful", "others"), ("ByName", "reused")],
)
def test_the_written_deliveries_convict_a_tame_pipeline(classes, name, needs):
    plan = plans.Plan(f"{classes}:{name}", supply=Supply(3), families=["repeat", "reuse"], scenes=[])
    _, history = campaign.hunt(plan.subject, plan.campaign(drawn=0))
    assert f"deliver {needs}" in history.command if needs else history is None


def test_one_mistake_does_not_hide_another_and_each_printed_command_was_run_again(classes, capsys):
    assert main(["campaign", f"{classes}:Both", "--family", "repeat", "--size", "3"]) == 1
    failures = [part for part in capsys.readouterr().out.split("\n\n") if "fail, broke a promise" in part]
    assert [shlex.split(part.partition("replay: ")[2])[3] for part in failures] == ["deliver wide", "deliver quoted"]
    assert all(part.endswith("run again: failed 5 of 5") for part in failures)


def test_a_failure_that_varies_is_held_back_and_said_to(command, tmp_path):
    once = f'mkdir {tmp_path}/tried || tail -n +2 "$1" > "$0"/all'
    (history,) = campaign.run(command(["sh", "-c", once]), [parse("deliver a")])
    picker = campaign.Examples()
    assert picker.offer(history) is None
    assert list(map(str, picker.held_back())) == ["failed 0 of 5, so it varies"]


@pytest.mark.parametrize(
    ("subject", "causes"),
    [
        ("broken/no-fsync", [("the write to events.new, which an fsync of that file", "ext4")]),
        ("broken/no-folder-fsync", [("the rename of events.new to events.json, which an fsync of the folder", "ext4")]),
        (
            "broken/synchronous-off",
            [("the write to rows.sqlite,", "ext4"), ("the folder entry of rows.sqlite,", "ext4")],
        ),
        ("duckdb", [("the folder entry of plain.duckdb,", "strict POSIX")]),
    ],
)
def test_an_outage_names_each_loss_that_a_failure_needs(subject, causes):
    (judgement,) = judged(subject, f"deliver a; {OUTAGE}")
    for (loss, model), cause in zip(sorted(causes), sorted(judgement.causes), strict=True):
        assert loss in cause
        assert model in cause


def test_the_search_for_a_cause_ends_though_files_have_random_names(command):
    subject = command(["sh", "-c", 'mktemp "$0/XXXXXXXX"; tail -n +2 "$1" >> "$0/all"; sync "$0/all"'], ["power"])
    (cause,) = judged(subject, f"deliver a; {OUTAGE}")[0].causes
    assert "the folder entry of all," in cause


def test_each_trial_starts_from_a_durable_copy_of_what_was_prepared_once(command, tmp_path):
    prepare = ["sh", "-c", f'echo >> {tmp_path}/runs; mkdir "$0/made"; : > "$0/all"', "{place}"]
    script = 'test -d "$0/made" && tail -n +2 "$1" >> "$0/all" && sync "$0/all"'
    subject = command(["sh", "-c", script], ["power"], prepare=prepare)
    histories = campaign.run(subject, [parse(f"deliver a; {OUTAGE}")] * 3)
    assert [judge(history).verdict for history in histories] == ["pass"] * 3
    assert (tmp_path / "runs").read_text() == "\n"


def test_a_prepared_place_that_remembers_its_path_leaves_the_trial_unknown(command):
    prepare = ["sh", "-c", 'echo "$0" > "$0/home"', "{place}"]
    subject = command(["sh", "-c", 'tail -n +2 "$1" >> "$(cat "$0/home")/all"'], prepare=prepare)
    assert "the folder in which `prepare` ran" in judged(subject, "deliver a")[0].why


def test_a_subject_can_state_its_versions(command):
    subject = command(["true"], versions=["echo", "Mine 1.2"])
    rows = adapter.provenance(subject, runner.describe(subject))
    runner.dismiss(subject)
    assert ("echo", "Mine 1.2") in [(row["name"], row["version"]) for row in rows]


@pytest.mark.parametrize("lacking", [{"f_bavail": 0}, {"f_flag": getattr(os, "ST_NOEXEC", 0)}])
def test_memory_that_is_full_or_runs_no_programs_is_not_used(monkeypatch, lacking):
    monkeypatch.delenv("LAB_TRIALS_DIR", raising=False)
    status = type("Status", (), {"f_bavail": 2**30, "f_frsize": 4096, "f_flag": 0} | lacking)
    monkeypatch.setattr(os, "statvfs", lambda _: status)
    assert trial.unfit(runner.MEMORY)
    assert runner.trials_folder() != runner.MEMORY


def test_a_disk_that_is_really_full_is_not_blamed_on_the_subject(command):
    (judgement,) = judged(command(["sh", "-c", "cat $1 > /dev/full"]), "deliver a")
    assert (judgement.verdict, "really full" in judgement.why) == ("unknown", True)


def test_memory_that_may_not_be_read_is_named_as_the_cause(monkeypatch):
    def refuse(call):
        raise PermissionError(13, "Permission denied", f"/proc/{call.thread}/mem")

    listener = syscalls.Listener(999)
    held = syscalls.NOTIFICATION.pack(1, 77, 0, next(iter(listener.names)), listener.arch, *[0] * 7)
    monkeypatch.setattr(syscalls.fcntl, "ioctl", lambda _, __, buffer: buffer.__setitem__(slice(None), held))
    monkeypatch.setattr(syscalls, "_decode", refuse)
    assert "may not read /proc/PID/mem" in listener.receive().unseen


def test_a_subject_is_not_interviewed_about_a_file_that_it_never_promised_to_refuse(classes):
    subject = f"{classes}:Sound"
    tables = verdict.raw(campaign.run(subject, [verdict.interview(runner.describe(subject))]))
    answers = verdict.by_question(verdict.judged(*tables), [subject])[subject].to_list()
    assert answers == ["partly: rows, not their source", "no", "no", "no"]


def test_each_sync_and_lock_of_a_sound_pipeline_is_missed_by_its_mutant():
    mutants = plans.Plan("sqlite", supply=Supply(3), scenes=["delivery"]).mutants()
    for guard in ("lock rows.sqlite", "fsync place after unlink rows.sqlite-journal"):
        _, history = campaign.hunt(f"without/{guard}/sqlite", mutants[guard])
        assert judge(history).breaks_promise


def test_a_budget_tries_each_family_early_and_says_what_it_left(classes, capsys):
    schedules = plans.Plan("broken/control-snapshot", supply=Supply(3)).campaign()
    runner.dismiss("broken/control-snapshot")
    early = {family for schedule in schedules[:12] for family in plans.families_of(schedule)}
    assert early >= {"kill", "acknowledgement", "disk", "power", "reader", "invalid", "flip", "reuse"}
    assert main(["campaign", f"{classes}:Slow", "--size", "3", "--minutes", "0.0001"]) == 1
    assert "Left untried: " in capsys.readouterr().out


def test_an_interrupt_prints_the_summary_so_far(classes, capsys, monkeypatch):
    seen, summary = [], checks.summary

    def interrupted(history):
        seen.append(history)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return summary(history)

    monkeypatch.setattr(checks, "summary", interrupted)
    assert main(["campaign", f"{classes}:Sound", "--size", "3", "--json"]) == 130
    printed = capsys.readouterr()
    assert [json.loads(line)["verdict"] for line in printed.out.splitlines()] == ["pass"] * 2
    assert " of 3 schedules passed" in printed.err
    assert "Left untried: " in printed.err
