"""Real children, real signals. The notebooks run the whole campaigns; this is a seeded slice."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from lab.notebooks.broken import BROKEN

from lab.cli import main
from lab.trials.faults import adapter, campaign, plans, runner, verdict
from lab.trials.faults.checks import judge
from lab.trials.faults.schedule import Schedule, Supply, parse

pytestmark = pytest.mark.usefixtures("watching")

SABOTAGED = Path(__file__).with_name("sabotaged.py")
APPENDS = ["sh", "-c", 'tail -n +2 "$1" >> "$0"/all']
# For each mistake, the family that it is to be filed under, and how long a delivery must be to show it.
MISTAKES = {
    "acknowledge-first": ("kill", 3),
    "separate-transactions": ("kill", 3),
    "unversioned-receipt": (None, 3),
    "look-up-then-insert": ("pause", 3),
    "largest-id": ("order", 3),
    "no-receipts": ("repeat", 3),
    "commit-each-record": ("invalid", 3),
    "commit-in-chunks": ("invalid", 300),
    "same-payload": (None, 3),
    "look-back": (None, 30),
    "ignored-payload": ("conflict", 3),
    "latest-lineage": ("order", 3),
    "replay-in-place": (None, 3),
    "swallowed-error": ("disk", 3),
    "attempt-last": ("disk", 3),
    "synchronous-off": ("power", 3),
    "no-fsync": ("power", 3),
    "no-folder-fsync": ("power", 3),
    "write-in-place": ("kill", 3),
    "no-checksum": ("flip", 30),
}


def run(subject, *texts):
    return list(campaign.run(subject, map(parse, texts), map=map))


@pytest.mark.parametrize(("subject", "first"), [("lab", 0), ("lab-tiny", 1)])
def test_our_pipeline_withstands_a_seeded_slice(subject, first):
    plan = plans.Plan(subject, supply=Supply(size=6))
    assert list(plan.scenes) == list(plans.SCENES)
    assert ("merged" in plan.kinds) == (subject == "lab-tiny")
    schedules = [*list(plan.enumerated())[first * 200 :: 400], *(plan.drawn(first, number) for number in range(6))]
    held, figure, broken = verdict.withstood(
        *verdict.raw([*plan.surveys, *campaign.run(subject, schedules)]), at_least=30
    )
    assert held, (figure, broken.rows())


@pytest.mark.parametrize(
    ("name", "folder"), [("analysis", "store"), ("replay", "store"), ("withdrawal", "store"), ("purge", "files")]
)
def test_a_retry_that_finds_its_work_done_makes_that_work_outlast_an_outage(name, folder):
    plan = plans.Plan("lab", supply=Supply(size=6), scenes=[name])
    scene = plan.scenes[name]
    last_sync = max(at for at, point in enumerate(scene.points) if str(point) == f"before fsync {folder}")
    actions = (*scene.before, scene.action._replace(fault="kill", at=str(last_sync)), scene.action, plans.OUTAGE)
    histories = campaign.run("lab", [Schedule(actions, seed, supply=plan.supply) for seed in range(2)], map=map)
    assert [judge(history).verdict for history in histories] == ["pass"] * 2


@pytest.mark.parametrize("schedule", ["query; submit a; query", "deliver a pause@work; supersede a; wake; deliver a"])
def test_a_batch_that_is_received_and_not_yet_judged_can_be_queried_and_superseded(schedule):
    assert judge(*run("lab", schedule)).verdict == "pass"


def test_a_correction_of_a_repeated_record_is_refused_until_its_first_delivery_goes():
    (history,) = run("lab", "deliver b; deliver a; supersede a; read; withdraw b; supersede a")
    replies = [entry.text for entry in history.entries if entry.kind == "reply"]
    assert (judge(history).verdict, replies) == ("pass", ["applied", "applied", "refused", "done", "applied"])


@pytest.mark.parametrize(
    ("sabotage", "schedule"),
    [
        ("NoFolderSync", "deliver a power@ack"),
        ("NoLedgerSync", "deliver a; deliver c power@0"),
        ("NoHashCheck", "deliver c; submit a; damage a tamper; recover"),
        ("NoSweepGuard", "deliver a; submit b pause@rename; sweep; wake; audit"),
    ],
)
def test_our_pipeline_is_convicted_once_a_safeguard_is_removed(sabotage, schedule):
    verdicts = [judge(*run(subject, schedule)).verdict for subject in ("lab", f"{SABOTAGED}:{sabotage}")]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize("name", BROKEN)
def test_each_broken_pipeline_is_convicted_and_its_command_replays_that(name, capsys):
    family, size = MISTAKES[name.removeprefix("broken/")]
    plan = plans.Plan(name, supply=Supply(size), families=[family or "repeat"])
    _, history = campaign.hunt(name, plan.campaign(drawn=0, timed=0))
    assert judge(history).families == [family] * bool(family)
    assert main(shlex.split(history.command)[1:]) == 1
    assert "fail, broke a promise" in capsys.readouterr().out


def test_a_class_is_convicted_as_a_command_too():
    histories = [
        run(f"command/broken/{name}", "deliver a; deliver c power@0") for name in ("control-snapshot", "no-fsync")
    ]
    assert [judge(history).verdict for (history,) in histories] == ["pass", "fail"]


def test_the_pipeline_that_most_were_made_from_is_acquitted():
    trials, history = campaign.hunt("sqlite", plans.Plan("sqlite", supply=Supply(size=6)).campaign(every=10, drawn=10))
    assert (trials > 60, history) == (True, None)


def test_points_are_found_by_running_and_a_kill_is_a_real_signal():
    plan = plans.Plan("broken/control-snapshot", supply=Supply(size=3))
    assert list(map(str, plan.scenes["delivery"].points[1:])) == [
        "before create events.new",
        "before write events.new",
        "before fsync events.new",
        "before rename events.json",
        "before fsync place",
        "before acknowledgement",
    ]
    kills = [s for s in plan.enumerated() if s.origin.endswith(": delivery") and "kill" in str(s) and "read" in str(s)]
    histories = list(campaign.run("broken/control-snapshot", kills))
    assert [e.text for h in histories for e in h.entries if e.kind == "death"] == ["SIGKILL"] * 6
    seen = [len(next(e.reading for e in h.entries if e.reading).versions["v1"].events) for h in histories]
    assert seen == [3] * 4 + [5] * 2


def test_a_failure_is_filed_under_what_it_needs_and_not_under_a_kill_beside_it():
    (history,) = run("broken/ignored-payload", "deliver a kill@ack; deliver a; deliver conflict")
    assert judge(history).families == ["conflict"]


def test_shrinking_leaves_only_what_the_failure_needs():
    (history,) = run("broken/largest-id", "deliver c kill@ack; deliver invalid; deliver a watch@1; read; deliver b")
    assert campaign.shrink(history).command == "lab trial broken/largest-id 'deliver c; deliver a' --seed 0 --size 3"


def test_an_interrupted_campaign_runs_only_what_is_missing(tmp_path):
    schedules, journal = [parse("deliver a kill@ack", seed) for seed in range(4)], tmp_path / "journal"
    first = list(campaign.run("sqlite", schedules[:3], journal=journal))
    journal.write_bytes(journal.read_bytes()[:-9])
    given = []

    def counting(function, items):
        given.extend(items)
        return map(function, items)

    assert list(campaign.run("sqlite", schedules, journal=journal, map=counting))[:3] == first
    assert given == schedules[2:]
    assert len(list(campaign.run("sqlite", schedules, journal=journal, map=lambda *_: []))) == 4


def test_a_journal_is_not_believed_once_the_subject_has_changed(command, tmp_path):
    def verdict_of(words):
        (history,) = campaign.run(command(words), [parse("deliver a; deliver a")], journal=tmp_path / "journal")
        return judge(history).verdict

    assert [verdict_of(["sh", "-c", 'tail -n +2 "$1" > "$0"/all']), verdict_of(APPENDS)] == ["pass", "fail"]


@pytest.mark.parametrize("guard", ["fsync store after mkdir journal", "fsync journal after rename *"])
def test_each_sync_of_the_journal_is_missed_when_an_old_ledger_is_restored(guard):
    schedules = [parse(text, supply=Supply(3)) for text in plans.WRITTEN if "restore" in text]
    assert {judge(history).verdict for history in campaign.run("lab", schedules)} == {"pass"}
    assert any(judge(history).breaks_promise for history in campaign.run(f"without/{guard}/lab", schedules))


def test_the_store_can_be_put_elsewhere_and_the_history_does_not_say_where(tmp_path):
    options = {"location": f"{tmp_path}/{{trial}}"}
    histories = list(campaign.run("lab", [parse("deliver a")] * 2, options=options, map=map))
    assert [judge(history).verdict for history in histories] == ["pass", "pass"]
    assert len(list(tmp_path.glob("*/ledger.sqlite"))) == 2
    assert str(tmp_path) not in repr(histories)


@pytest.mark.parametrize(
    ("subject", "answers"),
    [
        ("duckdb", ["partly: rows and file", "no", "no", "no"]),
        ("sqlite", ["pass: rows, file and record", "no", "no", "pass"]),
        ("delta", ["partly: rows, not their source", "partly: not every repeat", "no", "pass"]),
        ("dlt", ["partly: rows, not their source", "no", "no", "no"]),
        ("iceberg", ["partly: rows, not their source", "no", "no", "no"]),
        ("sqlite-utils", ["partly: rows, not their source", "no", "no", "no"]),
    ],
)
def test_peers_answer_what_they_can(subject, answers):
    if reason := adapter.missing(subject):
        pytest.skip(reason)
    tables = verdict.raw(campaign.run(subject, [verdict.interview(runner.describe(subject))], map=map))
    assert verdict.by_question(verdict.judged(*tables), [subject])[subject].to_list() == answers


def test_a_command_that_appends_is_convicted_of_counting_twice(command, capsys):
    subject = command(APPENDS, ["repeat"])
    assert main(["trial", subject, "deliver a"]) == 0
    capsys.readouterr()
    assert main(["trial", subject, "deliver a; read; deliver a", "--json", "--shrink"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert shlex.split(found["replay"])[2:4] == [subject, "deliver a; deliver a"]
    assert found["why"] == "events: v1 holds events 4, 5, 6 more than once"


def test_a_failure_that_was_never_promised_does_not_fail_a_campaign(capsys):
    assert main(["campaign", "broken/control-snapshot", "--random", "2", "--every", "10", "--size", "3"]) == 0
    assert "fail, never promised (truncated delivery)" in capsys.readouterr().out


def test_a_promise_that_was_never_tested_fails_a_campaign(command, capsys):
    assert main(["campaign", command(APPENDS, ["notification"]), "--every", "100", "--size", "3"]) == 1
    out = capsys.readouterr().out
    assert " 0 broke a promise" in out
    assert "Promised, and never put to the test: notification." in out


def test_a_conviction_makes_a_complete_pack_that_holds_the_subjects_code(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LAB_EVIDENCE", str(tmp_path))
    assert main(["campaign", "broken/ignored-payload", "--family", "conflict", "--size", "3", "--pack", "--json"]) == 1
    pack = Path(json.loads(capsys.readouterr().out.splitlines()[-1])["pack"])
    assert main(["verify", str(pack)]) == 0
    assert "1 of 1 convicted" in capsys.readouterr().out
    recorded = pl.read_parquet(pack / "campaign/histories/subjects.parquet")
    assert "class IgnoredPayload" in recorded.filter(name="broken.py")["code"].item()
    assert {"python", "sqlite"} <= {*recorded.filter(kind="package")["name"]}


def test_a_class_may_live_in_an_environment_that_lacks_lab(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "theirs"], check=True)
    (tmp_path / "mine.py").write_text(
        "import importlib.util, sys\n"
        "class Mine:\n"
        "    promises = ()\n"
        "    def __init__(self, place): pass\n"
        "    def read(self): return {'versions': {}}\n"
        "    def deliver(self, file): raise OSError(sys.prefix[-6:], importlib.util.find_spec('polars'))\n"
    )
    (tmp_path / "mine.toml").write_text('class = "mine.py:Mine"\npython = "theirs/bin/python"')
    assert judge(*run(str(tmp_path / "mine.toml"), "deliver a")).why.endswith("[Errno theirs] None")


def test_the_users_own_contract_and_files_are_delivered(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("feed.toml").write_text(
        """name = "fees"
        key = ["ref"]
        columns = { ref = { type = "text" }, payer = { type = "text" }, fee = { type = "decimal", scale = 2 } }
        totals = { by = ["payer"], sum = "fee" }"""
    )
    Path("may.csv").write_text('ref,payer,fee\n007,"Ng, A",1.50\nx,Bo,2.25\n')
    Path("june.csv").write_text("ref,payer,fee\nx,Bo,2.25\n7,Bo,-0.05\n")
    own = ["--contract", "feed.toml", "--file", "may.csv", "--file", "june.csv"]
    assert main(["trial", "lab", "deliver a; deliver b kill@commit; deliver b; export; calculate; replay", *own]) == 0
    assert "v1: events 7 007 x, which sum to 3.70" in capsys.readouterr().out
    assert main(["trial", "lab", "deliver c", *own]) == 2
    assert "none of your files can be `c`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("subject", "schedule", "cause"),
    [
        ("nothing", "deliver a", "expected one of lab"),
        ("absent.toml", "deliver a", "No such file"),
        ("json:JSONDecoder", "deliver a", "it has no promises"),
        ("sqlite", "withdraw a", "it has no withdraw"),
        ("absent.py:Mine", "deliver a", "No such file"),
    ],
)
def test_an_unusable_subject_is_refused_with_the_cause(subject, schedule, cause, capsys):
    assert main(["trial", subject, schedule]) == 2
    assert cause in capsys.readouterr().err
