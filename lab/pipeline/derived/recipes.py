"""A recipe says how a value was made: from which supplied files, under which contracts, by which calculations.

It names files in a folder, so it can leave the store. The structures, as JSON, are part of a value pack's format.
"""

import json
import re
import shutil
from datetime import date
from functools import cached_property
from pathlib import Path, PurePath
from typing import Annotated, Any

import msgspec
import polars as pl
from msgspec import Meta, Struct

from lab.errors import Refused
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.stored import Definition
from lab.pipeline.results import tables
from lab.pipeline.results.explain import Explanation, explain
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips

# A recipe may be a stranger's, so a name that becomes a path cannot leave its folder.
Name = Annotated[str, Meta(pattern=r"\A[a-z]+/\w[\w.-]*\Z")]


class SourceFile(Struct):
    """One batch. `set_aside` has, by outcome, the numbers of the valid records that the store did not use."""

    file: str
    batch: Annotated[str, Meta(pattern=r"\A[0-9a-f]+\Z")]
    sha256: str
    path: Name
    contract: Name
    set_aside: dict[str, list[int]]
    decisions: list[dict[str, Any]]
    first_date: date | None = None  # with `last_date`, a window's days, if its control file gave them
    last_date: date | None = None

    @property
    def left_out(self) -> set[int]:
        """Only the rules can say that a record is replaced or a delete."""
        by_rule = (skips.REPLACED, skips.DELETE)
        return {n for outcome, numbers in self.set_aside.items() if outcome not in by_rule for n in numbers}

    @property
    def releases(self) -> list[dict[str, Any]]:
        """The decisions that a person made."""
        return [decision for decision in self.decisions if decision["actor"]]


class FeedInput(Struct):
    feed: str
    version: str
    contract: Name
    deliveries: list[SourceFile]

    def __hash__(self) -> int:
        return hash((self.feed, *(file.batch for file in self.deliveries)))


class RecipeRun(Struct):
    """A calculation. Its `definition` names other runs, which come before it in the recipe."""

    id: str
    source: Name
    definition: Definition
    inputs: dict[str, FeedInput]

    @property
    def described(self) -> dict[str, str]:
        """What each table stands for. Its name alone does not say."""
        return {table: f"the {output} of {id}" for table, (id, output) in self.definition.results.items()} | {
            table: f"{used.feed} {used.version}, from {', '.join(file.file for file in used.deliveries) or 'no file'}"
            for table, used in self.inputs.items()
        }


class Recipe(Struct, kw_only=True, dict=True):
    """The rows that `where` picks, either of an `output` of the last of `runs`, or of the `total` of one feed."""

    subject: str
    where: dict[str, str]
    commit: int
    caveats: list[str]
    runs: list[RecipeRun] = []
    output: str = ""
    total: FeedInput | None = None

    @cached_property
    def inputs(self) -> list[FeedInput]:
        """Each once, however many runs read it."""
        every = [self.total] if self.total else [used for run in self.runs for used in run.inputs.values()]
        return list(dict.fromkeys(every))

    @property
    def contracts(self) -> list[str]:
        named = (name for used in self.inputs for name in (used.contract, *(f.contract for f in used.deliveries)))
        return list(dict.fromkeys(named))

    @property
    def paths(self) -> set[str]:
        sources = {file.path for used in self.inputs for file in used.deliveries}
        return sources | {run.source for run in self.runs} | set(self.contracts)


def total_row(total: Explanation) -> pl.DataFrame:
    return pl.DataFrame({"total": [None if total.total is None else str(total.total)], "records": [total.count]})


def write_recipe(
    folder: Path, subject: View | Calculation, where: Where, output: str | None = None
) -> tuple[Recipe, pl.DataFrame]:
    """Copy into a folder all that a total, or some rows of a calculation, were made from. The frame is that value."""
    asked = {column: "" if cell is None else str(cell) for column, cell in where.items()}
    if isinstance(subject, Calculation):
        answer = subject.explain(where, output=output, summary=True)
        recipe = Recipe(subject=subject.id, where=asked, commit=answer.commit, caveats=answer.caveats + answer.notes)
        recipe.output = subject.output_name(output)
        for place, run in enumerate({run.id: run for run in subject.with_inner().values()}.values(), 1):
            name = f"calculations/{place}.{'sql' if run.definition.language == 'sql' else 'py'}"
            _place(folder, name).write_bytes(run.source.encode())
            inputs = {source: _input(folder, view) for source, view in run.views.items()}
            recipe.runs.append(RecipeRun(run.id, name, msgspec.structs.replace(run.definition, steps=[]), inputs))
        return recipe, pl.DataFrame(answer.rows)
    total = explain(subject, where)
    if total.purged:
        raise Refused(f"this value cannot be recomputed: {'; '.join(total.purged)}")
    if subject.contract.mode == "events":  # in any other mode, a file that adds nothing may still retire records
        subject = subject.only(set(pl.DataFrame(total.records)["batch"]))
    recipe = Recipe(subject=subject.feed, where=asked, commit=total.commit, caveats=total.caveats)
    recipe.total = _input(folder, subject)
    return recipe, total_row(total)


def _input(folder: Path, view: View) -> FeedInput:
    state, files, sources = view.context.state, view.context.files, []

    def contract(sha256: str) -> str:
        name = f"contracts/{sha256[:16]}.json"
        _place(folder, name).write_bytes(msgspec.json.format(files.read(sha256)))
        return name

    for part in (part for part in view.parts if part.batch not in state.purged):
        received, control = state.batches[part.batch].received, state.batches[part.batch].control
        name = f"sources/{received.artifact[:12]}-" + re.sub(r"[^\w.-]", "_", PurePath(received.file).name)[-60:]
        shutil.copyfile(files.path(received.artifact), _place(folder, name))
        aside = dict(skips.load(files, part.skipped).group_by("outcome", maintain_order=True).agg("_record").rows())
        decisions = json.loads(tables.decisions(state, part.batch).write_json())
        read_with = contract(state.readings[part.reading].contract)
        sources.append(SourceFile(received.file, part.batch, received.artifact, name, read_with, aside, decisions))
        sources[-1].first_date, sources[-1].last_date = control.first_date, control.last_date
    return FeedInput(view.feed, view.version.name, contract(view.version.declared.contract), sources)


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(exist_ok=True)
    return folder / name
