"""A recipe says how a value was made: from which supplied files, under which contracts, by which calculations.

It names files in a folder, so it can leave the store. The structures, as JSON, are part of a value pack's format.
"""

import json
import re
import shutil
from datetime import date
from pathlib import Path, PurePath
from typing import Annotated, Any

import msgspec
import polars as pl
from msgspec import Meta, Struct

from lab.errors import Refused
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.stored import Definition, Stored
from lab.pipeline.results import tables
from lab.pipeline.results.explain import Explanation, explain
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips
from lab.store.entries import Part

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


class Recipe(Struct, kw_only=True):
    """The rows that `where` picks, either of an `output` of the last of `runs`, or of the `total` of one feed."""

    subject: str
    where: dict[str, str]
    commit: int
    caveats: list[str]
    runs: list[RecipeRun] = []
    output: str = ""
    total: FeedInput | None = None

    @property
    def inputs(self) -> list[FeedInput]:
        """Each once, however many runs read it."""
        every = [self.total] if self.total else [used for run in self.runs for used in run.inputs.values()]
        return [used for place, used in enumerate(every) if used not in every[:place]]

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
    writer, asked = _RecipeWriter(folder), {column: "" if cell is None else str(cell) for column, cell in where.items()}
    if isinstance(subject, Calculation):
        answer = subject.explain(where, output=output, summary=True)
        writer.run(subject)
        recipe = Recipe(subject=subject.id, where=asked, commit=answer.commit, caveats=answer.caveats + answer.notes)
        recipe.runs, recipe.output = list(writer.runs.values()), subject.output_name(output)
        return recipe, pl.DataFrame(answer.rows)
    total = explain(subject, where)
    if total.purged:
        raise Refused(f"this value cannot be recomputed: {'; '.join(total.purged)}")
    if subject.contract.mode == "events":  # in any other mode, a file that adds nothing may still retire records
        subject = subject.only(set(pl.DataFrame(total.records)["batch"]))
    recipe = Recipe(subject=subject.feed, where=asked, commit=total.commit, caveats=total.caveats)
    recipe.total = writer.input(subject)
    return recipe, total_row(total)


class _RecipeWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs: dict[str, RecipeRun] = {}

    def run(self, stored: Stored) -> None:
        definition = msgspec.structs.replace(stored.definition, steps=[])
        for source in definition.results:
            self.run(stored.inner(source)[0])
        if stored.entry.id not in self.runs:
            name = f"calculations/{len(self.runs) + 1}.{'sql' if definition.language == 'sql' else 'py'}"
            self._place(name).write_bytes(stored.source.encode())
            inputs = {source: self.input(stored.view(source)) for source in definition.inputs}
            self.runs[stored.entry.id] = RecipeRun(stored.entry.id, name, definition, inputs)

    def input(self, view: View) -> FeedInput:
        files = [self._file(view, part) for part in view.parts if part.batch not in view.context.state.purged]
        return FeedInput(view.feed, view.version.name, self._contract(view, view.version.declared.contract), files)

    def _file(self, view: View, part: Part) -> SourceFile:
        state, files = view.context.state, view.context.files
        received, control = state.batches[part.batch].received, state.batches[part.batch].control
        safe_name = re.sub(r"[^\w.-]", "_", PurePath(received.file).name)[-60:].removesuffix(".new")  # marks a draft
        name = f"sources/{received.artifact[:12]}-{safe_name}"
        shutil.copyfile(files.path(received.artifact), self._place(name))
        aside = skips.load(files, part.skipped).group_by("outcome", maintain_order=True).agg("_record")
        decisions = json.loads(tables.decisions(state, part.batch).write_json())
        read_with = self._contract(view, state.readings[part.reading].contract)
        days = control.first_date, control.last_date
        return SourceFile(
            received.file, part.batch, received.artifact, name, read_with, dict(aside.rows()), decisions, *days
        )

    def _contract(self, view: View, sha256: str) -> str:
        name = f"contracts/{sha256[:16]}.json"
        self._place(name).write_bytes(msgspec.json.format(view.context.files.read(sha256)))
        return name

    def _place(self, name: str) -> Path:
        (self.folder / name).parent.mkdir(exist_ok=True)
        return self.folder / name
