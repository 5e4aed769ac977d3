"""Real children, real signals. The notebooks run the whole campaigns; this is a seeded slice."""

import json
import shlex
from pathlib import Path

import pytest

from lab.cli import main
from lab.trials.faults import campaign, plans, timeline, trial, verdict
from lab.trials.faults.checks import judge
from lab.trials.faults.schedule import parse
from lab.trials.subjects import protocol
from lab.trials.subjects.broken import BROKEN

SABOTAGED = Path(__file__).with_name("sabotaged.py")


def run(subject, *texts):
    return list(campaign.run(subject, map(parse, texts), map=map))


def test_our_pipeline_withstands_a_seeded_slice():
    plan = plans.Plan("lab")
    assert list(plan.scenes) == list(plans.SCENES)
    schedules = [*list(plan.enumerated())[::150], *(plan.drawn(0, number) for number in range(10))]
    held, figure, broken = verdict.withstood(verdict.raw([*plan.surveys, *campaign.run("lab", schedules)]), at_least=30)
    assert held, (figure, broken.rows())


@pytest.mark.parametrize(
    ("sabotage", "schedule"),
    [
        ("NoFolderSync", "deliver a power@ack"),
        ("NoHashCheck", "deliver c; submit a; damage a tamper; recover"),
        ("NoSweepGuard", "deliver a; submit b pause@rename; sweep; wake; audit"),
    ],
)
def test_our_pipeline_is_convicted_once_a_safeguard_is_removed(sabotage, schedule):
    verdicts = [judge(*run(subject, schedule)).verdict for subject in ("lab", f"{SABOTAGED}:{sabotage}")]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize("name", BROKEN)
def test_each_broken_pipeline_is_convicted_and_its_command_replays_that(name, capsys):
    _, history = campaign.hunt(name, drawn=0)
    assert main(shlex.split(history.command)[1:]) == 1
    assert "fail, broke a promise" in capsys.readouterr().out


def test_the_pipeline_that_most_were_made_from_is_acquitted():
    trials, history = campaign.hunt("sqlite", drawn=20)
    assert (trials > 60, history) == (True, None)


def test_steps_are_found_by_running_and_a_kill_is_a_real_signal():
    plan = plans.Plan("broken/control-snapshot")
    steps = [trial.label(point) for point in plan.scenes["delivery"].points if point.when == "after"]
    assert steps == [
        "after create events.new",
        "after fsync events.new",
        "after rename events.json",
        "after fsync place",
    ]
    kills = [s for s in plan.enumerated() if s.origin.endswith(": delivery") and "kill" in str(s)]
    histories = list(campaign.run("broken/control-snapshot", kills))
    assert [e.text for h in histories for e in h.entries if e.kind == "death"] == ["SIGKILL"] * 10
    seen = [len(next(e.reading for e in h.entries if e.reading).versions["v1"].events) for h in histories]
    assert seen == [3] * 6 + [5] * 4


def test_shrinking_leaves_only_what_the_failure_needs():
    (history,) = run("broken/largest-id", "deliver c kill@ack; deliver invalid; deliver a watch@1; read; deliver b")
    assert campaign.shrink(history).schedule == "deliver c; deliver a"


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


def test_the_store_can_be_put_elsewhere_and_the_history_does_not_say_where(tmp_path):
    options = {"location": f"{tmp_path}/{{trial}}"}
    histories = list(campaign.run("lab", [parse("deliver a")] * 2, options=options, map=map))
    assert [judge(history).verdict for history in histories] == ["pass", "pass"]
    assert len(list(tmp_path.glob("*/ledger.sqlite"))) == 2
    assert str(tmp_path) not in repr(histories)


@pytest.mark.parametrize(
    ("subject", "answers"),
    [
        ("duckdb", ["partly: rows and file", "no", "no", "no", "no"]),
        ("sqlite", ["pass: rows, file and record", "pass", "no", "no", "pass"]),
        ("delta", ["partly: rows, not their source", "pass", "partly: not every repeat", "no", "pass"]),
        ("dlt", ["partly: rows, not their source", "no", "no", "no", "no"]),
    ],
)
def test_peers_answer_what_they_can(subject, answers):
    if reason := protocol.missing(subject):
        pytest.skip(reason)
    table = verdict.raw(campaign.run(subject, [verdict.interview(trial.describe(subject))], map=map))
    assert verdict.by_question(table, [subject])[subject].to_list() == answers


def test_a_command_that_appends_is_convicted_of_counting_twice(tmp_path, capsys):
    (tmp_path / "show.awk").write_text(
        r"""BEGIN { printf "{\"versions\": {\"v1\": {\"events\": [" }
            { printf "%s[%s, \"%s\", %s]", (NR > 1 ? "," : ""), $1, $2, $3 } END { print "]}}}" }"""
    )
    (subject := tmp_path / "it's mine.toml").write_text(
        """promises = ["repeat"]
        deliver = ["sh", "-c", 'tail -n +2 "$0" >> "$1"/all', "{file}", "{place}"]
        read = ["awk", "-F,", "-f", "show.awk", "{place}/all"]"""
    )
    assert main(["trial", str(subject), "deliver a"]) == 0
    capsys.readouterr()
    assert main(["trial", str(subject), "deliver a; read; deliver a", "--json", "--shrink"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert shlex.split(found["replay"])[2:4] == [str(subject), "deliver a; deliver a"]
    assert found["why"] == "events: v1 holds events 5, 6, 7 more than once"


def test_a_kill_takes_the_command_with_it(tmp_path):
    (subject := tmp_path / "slow.toml").write_text(
        """promises = []
        deliver = ["sh", "-c", "sleep 600; echo late"]
        read = ["echo", '{"versions": {}}']"""
    )
    (history,) = run(str(subject), "deliver a kill@200ms")
    assert list(timeline.lines(history))[:2] == [
        f"{'deliver a':<20} KILL after 200 ms",
        f"{'deliver a':<20} dies of SIGKILL",
    ]


def test_the_campaign_command_fails_only_on_a_broken_promise(capsys):
    assert main(["campaign", "sqlite", "--random", "2", "--every", "20"]) == 0
    assert "fail, never promised (truncated delivery)" in capsys.readouterr().out
    assert main(["campaign", "broken/ignored-payload", "--random", "0", "--every", "100"]) == 1
    assert "replay: lab trial broken/ignored-payload 'deliver a; deliver conflict'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("subject", "schedule", "cause"),
    [
        ("nothing", "deliver a", "expected one of lab"),
        ("absent.toml", "deliver a", "No such file"),
        ("json:JSONDecoder", "deliver a", "it has no promises"),
        ("sqlite", "withdraw a", "it has no withdraw"),
        ("duckdb", "deliver a power@1", "not `stepped`"),
    ],
)
def test_an_unusable_subject_is_refused_with_the_cause(subject, schedule, cause, capsys):
    assert main(["trial", subject, schedule]) == 2
    assert cause in capsys.readouterr().err
