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
    caption = "Subject by fault, with the number of schedules"
    return run.table("by-fault", matrix, caption, cases="trials", row="faults", column="subject")


def conclude(run: Experiment, id: str, subject: str, found: verdict.Judged, *, scope: str) -> Claim:
    """A promise that our own pipeline breaks fails the run. One that another breaks is what the run found."""
    where = {"subject": subject}
    if subject not in OURS and any(j.breaks_promise for history, j in found if history.subject == subject):
        statement = f"Finding: {subject} breaks a promise."
        return run.claim(id, statement, scope=scope, check="convicted", of=TABLES, where=where, subjects=[subject])
    statement = f"In these schedules, {subject} breaks no promise."
    return run.claim(id, statement, scope=scope, check="withstood", of=TABLES, where=where)


def write_pack(subject: str, found: verdict.Judged, settings: Mapping[str, Any]) -> Path:
    with redirect_stdout(io.StringIO()):  # what a notebook would show
        run = Experiment("campaign", "Does this pipeline keep its promises under faults?", parameters=settings)
        keep(run, (history for history, _ in found), [subject])
        scope = f"{len(found):,} schedules"
        conclude(run, "promises", subject, found, scope=scope)
        run.claim("tested", "Each of its promises was put to the test.", scope=scope, check="covered", of=TABLES)
        run.limits(LIMITS)
        with suppress(Refused):  # a failed claim, which the sealed pack records
            run.finish()
    assert run.pack
    return run.pack
