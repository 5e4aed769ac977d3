"""Fault trials in a pack: the same tables and claims, whether a notebook ran them or `lab campaign`."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import polars as pl

from lab.errors import Refused
from lab.evidence.experiment import Experiment
from lab.evidence.model import Claim
from lab.trials.faults import adapter, runner, verdict
from lab.trials.faults.history import History
from lab.trials.faults.schedule import FAMILIES
from lab.wording import counted

QUESTION = "Does this pipeline keep its promises under faults?"
TABLES = ["trials", "contents"]  # what a claim about the trials is judged from
OURS = ("lab", "lab-tiny")
LIMITS = [
    "A pass covers the schedules that were run, and is no proof.",
    "Power loss is a model of what POSIX promises, which is less than most file systems give. The file system's own "
    "recovery, and a drive that lies about its cache, are outside it.",
    "Faults land between system calls. Only timed kills reach between writes to a mapped file.",
    "Where a subject has several threads, a numbered point may be another call when the schedule is run again.",
]


def keep(run: Experiment, histories: Iterable[History], subjects: Sequence[str]) -> pl.DataFrame:
    """Save the trials, and each subject's code and package versions. Returns the matrix of fault by subject."""
    histories = list(histories)
    trials, contents = verdict.raw(histories)
    run.history("trials", trials, show=verdict.SHOWN)
    run.history("contents", contents, show=[])
    rows = []
    for subject in dict.fromkeys(history.subject for history in histories):
        rows += adapter.provenance(subject, runner.describe(subject))
        runner.dismiss(subject)
    columns = ["subject", "kind", "name", "version"]
    run.history("subjects", pl.DataFrame(rows, dict.fromkeys([*columns, "code"], pl.String)), show=columns)
    matrix = verdict.by_fault(verdict.judged(trials, contents), subjects)
    if left_out := [fault for fault, *cells in matrix.rows() if {*cells} - {"not applicable"} == {"not run"}]:
        run.not_run("faults-left-out", f"Trials of these faults: {'; '.join(left_out)}.", "no schedule had them")
    caption = "Subject by fault, with the number of schedules"
    return run.table("by-fault", matrix, caption, cases="trials", row="faults", column="subject")


def conclude(run: Experiment, id: str, subject: str, found: verdict.Judged, *, scope: str) -> Claim:
    """A promise that our own pipeline breaks fails the run. One that another breaks is what the run found."""
    where = {"subject": subject}
    broken = [(history, j) for history, j in found if history.subject == subject and j.breaks_promise]
    if broken and subject not in OURS:
        history, first = broken[0]
        how: dict[str, Any] = {"check": "convicted", "of": TABLES, "where": where, "subjects": [subject]}
        statement = f"{subject} breaks a promise under: {'; '.join(_faults_failed(broken))}."
        replay = (history.shrunk or history).command
        return run.finding(id, statement, scope=scope, cause=" ".join(first.causes) or first.why, replay=replay, **how)
    statement = f"In these schedules, {subject} breaks no promise."
    return run.claim(id, statement, scope=scope, check="withstood", of=TABLES, where=where)


def record(run: Experiment, subject: str, found: verdict.Judged) -> None:
    """One subject's campaign. The promises that it broke are an observation, so two packs differ if those do."""
    keep(run, (history for history, _ in found), [subject])
    faults, scope = _faults_failed(found), counted(len(found), "schedule")
    run.observe("broken-promises", pl.DataFrame({"fault": faults}, {"fault": pl.String}))
    kept = conclude(run, "promises", subject, found, scope=scope)
    tested = run.claim("tested", "Each of its promises was put to the test.", scope=scope, check="covered", of=TABLES)
    if faults:
        run.answer(f"No: {subject} broke a promise in {sum(j.breaks_promise for _, j in found):,} of {scope}.")
    elif kept.verdict == tested.verdict == "pass":
        run.answer(f"Yes, in all {scope} that {subject} was given.")
    else:
        run.answer(f"Undecided: {subject} broke no promise in {scope}, but they did not test every one.")
    run.limits(LIMITS)


def write_pack(subject: str, found: verdict.Judged, settings: Mapping[str, Any]) -> Path:
    """`lab reproduce` gives the settings to templates/campaign.ipynb, which must declare them."""
    with redirect_stdout(io.StringIO()):  # what a notebook would show
        run = Experiment("campaign", QUESTION, parameters=settings)
        record(run, subject, found)
        with suppress(Refused):  # a failed claim, which the sealed pack records
            run.finish()
    assert run.pack
    return run.pack


def _faults_failed(found: verdict.Judged) -> list[str]:
    broken = (j for _, j in found if j.breaks_promise)
    return sorted({fault for j in broken for fault in [FAMILIES[family] for family in j.families] or ["no fault"]})
