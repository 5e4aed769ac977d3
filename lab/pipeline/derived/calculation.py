"""A calculation as its reader has it: the result of a query or of steps, and the records behind its rows."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape

import polars as pl

from lab.errors import Damaged, LabError, NotFound
from lab.lineage import Lineage
from lab.pipeline.derived import contributors
from lab.pipeline.derived.inputs import described
from lab.pipeline.derived.stored import Parameter, Stored
from lab.pipeline.display import Shown
from lab.pipeline.results.selection import Where, equal
from lab.wording import counted


@dataclass(repr=False)
class CalculationExplanation(Shown):
    calculation: str
    source: str  # SHA-256 of the query or the steps; `Calculation.source` has the text
    commit: int
    inputs: list[str]
    caveats: list[str]
    purged: list[str]
    notes: list[str] = field(default_factory=list)  # floats, missing values, and what conditions read
    count: int | None = None
    artifacts: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)  # the files that these artifacts were sent to mend
    proved: bool | None = None
    rows: pl.DataFrame | None = None
    records: pl.DataFrame | None = None


class Calculation(Stored, ABC):
    """One stored run. Nothing that the store takes in later changes it; only a purge of its records removes it."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.definition.parameters

    @abstractmethod
    def contributors(self, output: str, rows: pl.Series) -> contributors.Contributors: ...

    @abstractmethod
    def ends(self, source: str, batch: str, records: pl.Series | None) -> pl.DataFrame:
        """Each end of each `record`'s trail: its `outcome`, `step` and `detail`, and the `row` if it is an output's."""

    @abstractmethod
    def approximate(self, output: str) -> list[str]:
        """The columns that went through a float."""

    @cached_property
    def changed(self) -> str | None:
        """For a query that release 0.2.0 stored: why today's rules would give another figure, if they would."""
        return None

    @property
    def outputs(self) -> dict[str, pl.DataFrame]:
        return {name: self.output(name) for name in self.names("output")}

    @property
    def result(self) -> pl.DataFrame:
        """The only output, or the one named `result`."""
        return self.output()

    @property
    def dead_letters(self) -> dict[str, pl.DataFrame]:
        return {name: self.read(f"dead/{name}") for name in self.names("dead")}

    @property
    def lineage(self) -> Lineage:
        """Health, drawing and the rest, with each input's rows as items."""
        raise LabError(f"{self.id} is written in SQL, and has no steps; `explain` and `trace` give its lineage")

    def outcomes(self) -> pl.DataFrame:
        """The one outcome of each row of each input, with the record that it came from."""
        found = []
        for source in sorted(self.lineage.sources, key=list(self.inputs).index):
            origin = self.read(f"origin/{source}").select(batch="_batch", record="_record", line="_line")
            ends = self.lineage.outcomes(source).drop("source", "item")
            found.append(origin.select(pl.lit(source).alias("input"), pl.all()).hstack(ends))
        return pl.concat(found)

    def reached(self, source: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
        """The result rows that records of one input's batch reached; for one that reached none, where it stopped."""
        ends = self.ends(source, batch, None if records is None else pl.Series(records, dtype=pl.Int64)).unique()
        ends = ends.filter((pl.col("outcome") == "emitted") == (pl.col("outcome") == "emitted").any().over("record"))
        rows = []
        for name, frame in self.outputs.items():
            numbers = ends.filter(step=name)["row"].drop_nulls().unique()
            rows.append(numbers.to_frame().with_columns(step=pl.lit(name), values=_as_json(frame[numbers])))
        return ends.join(pl.concat(rows), on=["step", "row"], how="left").sort(pl.all())

    def explain(
        self,
        where: Where,
        *,
        output: str | None = None,
        summary: bool = False,
        raw: bool = False,
        prove: bool = False,
    ) -> CalculationExplanation:
        """The records behind the result rows that match; with `prove`, those rows recomputed from their bytes alone."""
        if self.purged and not prove:
            return self._nothing_explained()
        result = self.output(output)
        chosen = matching_rows(result, where, self.timezone)
        if chosen.is_empty():
            asked = " ".join(f"{column}={value}" for column, value in where.items())
            raise NotFound(f"no row of {self.id} matches {asked}" if where else f"{self.id} has no rows")
        return self.explain_rows(chosen, output=output, summary=summary, raw=raw, prove=prove)

    def explain_rows(
        self,
        rows: pl.Series,
        *,
        output: str | None = None,
        summary: bool = False,
        raw: bool = False,
        prove: bool = False,
    ) -> CalculationExplanation:
        """The same for rows by their numbers, from 0."""
        answer, batches = self._nothing_explained(), self.context.state.batches
        found = self.contributors(self.output_name(output), rows)
        views = [view.only(set(origin["_batch"].unique())) for view, origin in found.origins.values()]
        answer.rows, answer.notes = self.output(output)[rows], found.notes
        answer.count = sum(origin.height for _, origin in found.origins.values())
        answer.artifacts = list(dict.fromkeys(batches[p.batch].received.artifact for view in views for p in view.parts))
        answer.corrections = list(dict.fromkeys(said for view in views for said in view.corrections()))
        if not summary:
            none = contributors.LISTED.to_frame().with_columns(**({"raw": pl.lit(None, pl.Binary)} if raw else {}))
            listed = (contributors.listed(source, *origin, raw=raw) for source, origin in found.origins.items())
            answer.records = pl.concat([none, *(frame for frames in listed for frame in frames)])
        if prove:
            if not found.proves():
                raise Damaged(
                    f"the retained source, given only the {counted(answer.count, 'record')} named, does not give "
                    f"these rows of {self.id} again. A step that reads a clock or other state cannot be recomputed."
                )
            answer.proved = True
        return answer

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), *([] if self.purged else map(repr, self.outputs.values()))])

    def _repr_html_(self) -> str:
        frames = [] if self.purged else [frame._repr_html_() for frame in self.outputs.values()]
        return f"<pre>{escape(chr(10).join(self._heading()))}</pre>{''.join(frames)}"

    def _heading(self) -> list[str]:
        return [f"{self.id}, as of commit {self.pinned}", *described(self.entry), *self.caveats, *self.purged]

    def _nothing_explained(self) -> CalculationExplanation:
        source, inputs = hashlib.sha256(self.source.encode()).hexdigest(), described(self.entry)
        return CalculationExplanation(self.id, source, self.pinned, inputs, self.caveats, self.purged)


def _as_json(rows: pl.DataFrame) -> pl.Series:
    """JSON has no bytes, and only text for keys, so a column with bytes or a map is given as Python writes it."""
    odd = [column for column in rows if re.search("Binary|Map", str(column.dtype))]
    written = (pl.Series(each.name, [v if v is None else str(v) for v in each.to_list()], pl.String) for each in odd)
    return rows.with_columns(written).to_struct().struct.json_encode()


def matching_rows(result: pl.DataFrame, where: Where, timezone: str = "UTC") -> pl.Series:
    return result.with_columns(equal(where, result.schema, timezone).alias("_chosen"))["_chosen"].arg_true()
