"""Fault tables as release 0.1 saved them, in which a trial has no verdict column.

Its histories are judged by today's checks. They are then filed and counted as that release did, so that its packs
verify with the figures that they were published with.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import polars as pl

from lab.trials.faults.checks import FILE_FAMILIES, Judgement, judge
from lab.trials.faults.history import Event, History, Output, Readout, Workload
from lab.trials.faults.schedule import FAULTS


def holds(table: pl.DataFrame) -> bool:
    return "files" in table.columns


def histories(table: pl.DataFrame) -> list[History]:
    def entry(saved: dict[str, Any]) -> dict[str, Any]:
        reading = saved.get("reading") and Readout.of(saved["reading"], lambda given: Output.of(given).shared())
        return saved | {"reading": reading}

    workloads = {files: _workload(msgspec.json.decode(files)) for files in table["files"].unique()}
    found = []
    for row in table.iter_rows(named=True):
        kept = {name: row[name] for name in ("subject", "origin", "schedule", "seed")}
        kept |= {"promises": msgspec.json.decode(row["promises"]), "workload": workloads[row["files"]]}
        found.append(
            msgspec.convert(kept | {"entries": list(map(entry, msgspec.json.decode(row["entries"])))}, History)
        )
    return found


def _workload(files: dict[str, str]) -> Workload:
    def events(text: str) -> list[Event] | None:
        cells = [line.split(",") for line in text.splitlines()[1:]]
        return [(int(c[0]), c[1], int(c[2])) for c in cells] if all(c[2].isdigit() for c in cells) else None

    deliveries = {name.removesuffix(".csv"): events(text) for name, text in files.items() if name.endswith(".csv")}
    return Workload(deliveries, [name.removesuffix(".json") for name in files if name.endswith(".json")]).shared()


def judged(history: History) -> Judgement:
    """Detected damage was a pass, a retry was a repeat, and any two files were out of order."""
    actions, judgement = history.planned.actions, judge(history)
    faults = [(actions[entry.action].fault, entry.text) for entry in history.entries if entry.kind == "fault"]
    injected = {"acknowledgement" if pair == ("kill", "before acknowledgement") else FAULTS[pair[0]] for pair in faults}
    injected -= {"pause"} if "race" in injected else set()
    sent = [action.target for action in actions if action.operation in ("deliver", "submit")]
    implied = [FILE_FAMILIES[file] for file in sent if file in FILE_FAMILIES]
    implied += ["repeat"] * (len(set(sent)) < len(sent)) + ["order"] * (len(set(sent)) > 1)
    return judgement._replace(
        verdict="pass" if judgement.verdict == "detected" else judgement.verdict,
        families=sorted(injected) or implied[:1],
        promised={*injected, *implied} <= {*history.promises},
    )


def with_version_question(questions: pl.DataFrame, last_readings: Sequence[Readout | None]) -> pl.DataFrame:
    """Its second question, which any name for a version passed."""
    named = [reading and all(output.rule for output in reading.versions.values()) for reading in last_readings]
    row = ["Which version?", *("not run" if each is None else "pass" if each else "no" for each in named)]
    return pl.concat([questions[:1], pl.DataFrame([row], questions.schema, orient="row"), questions[1:]])
