"""Capturing an export: rows from one snapshot, checked as a delivery would be, and retained with their origin."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
import polars as pl

from lab.errors import LabError, NotFound
from lab.feeds.checks import ColumnTally
from lab.pipeline.context import Context
from lab.pipeline.derived import send
from lab.pipeline.derived.calculation import matching_rows
from lab.pipeline.derived.export import Export, status_of
from lab.pipeline.derived.finding import find
from lab.pipeline.derived.stored import runs
from lab.pipeline.results.selection import Where, in_totals
from lab.pipeline.results.view import ORIGIN, Choice, View, unresolved
from lab.store import segments
from lab.store.disk import removing
from lab.store.entries import AnyEntry, Exported, Input
from lab.store.files import Files
from lab.store.findings import Check, Control
from lab.store.state import State
from lab.wording import counted


@dataclass
class Capture:
    kind: Literal["records", "totals", "result"]
    source: str
    pinned: int
    inputs: dict[str, Input]
    types: pl.Schema
    pieces: Iterable[tuple[pl.DataFrame, pl.DataFrame]]  # rows, and for each its record, group or row of the result
    gaps: list[str]  # these hold the export
    notes: list[str]
    total: str | None = None
    output: str | None = None
    effective: date | None = None
    numbered: dict[str, str] = field(default_factory=dict)  # what the ledger calls a column whose name may be a cell


def capture(context: Context, source: str, where: Where, totals: bool, output: str | None, choice: Choice) -> Capture:
    state = context.ledger.as_of(choice.get("as_of"))
    if source not in state.feeds and runs(state, source):
        if totals or any(value is not None for setting, value in choice.items() if setting != "as_of"):
            raise LabError(f"{source} is a calculation: its inputs are pinned, and it has a result in place of totals")
        return of_calculation(context, state, source, where, output)
    if source not in state.feeds:
        known = ", ".join([*state.feeds, *(entry.id for entry in runs(state))]) or "none"
        raise NotFound(f"no feed or calculation is called {source}; this store has {known}")
    if output:
        raise LabError(f"{source} is a feed, and only a calculation has outputs to choose from")
    return of_feed(View.chosen(context, source, choice), where, totals=totals)


def of_feed(view: View, where: Where, *, totals: bool) -> Capture:
    view.require_publication()
    about = (view.feed, view.commit, {view.feed: view.as_input()})
    effective = view.admission.effective if view.admission else None
    if totals:
        rows = view.totals()
        rows = rows.filter(in_totals(where, rows.schema, view.contract))
        gaps = [caveat for caveat in view.caveats if caveat not in view.waiting]
        pieces: Iterable[tuple[pl.DataFrame, pl.DataFrame]] = [(rows, rows.drop("total"))]
        return Capture("totals", *about, rows.schema, pieces, gaps, view.waiting, "total", effective=effective)
    types, notes = view.no_rows(where).drop(ORIGIN).schema, view.waiting + view.left_out(where)
    summed = view.contract.totals.sum if view.contract.totals else None
    pieces = ((rows.drop(ORIGIN), rows.select("_batch", "_record")) for rows in view.pieces(where))
    return Capture("records", *about, types, pieces, view.gaps, notes, summed, effective=effective)


def of_calculation(context: Context, state: State, name: str, where: Where, output: str | None) -> Capture:
    made = find(context, state, name)
    rows = made.output(output)
    output = made.output_name(output)
    chosen = matching_rows(rows, where, made.timezone)
    waiting = (said for used in made.inputs.values() for said in unresolved(state.feeds[used.feed]))
    gaps, notes = list(made.entry.caveats), list(dict.fromkeys([*made.entry.notes, *waiting, *made.behind_notice]))
    pieces = [(rows[chosen], pl.DataFrame({"row": chosen.cast(pl.Int64)}))]
    # A name that is in no source and no contract, such as one that PIVOT made, must not outlive a purge.
    declared = (name for view in made.all_views().values() for name in view.shape().columns)
    written = " ".join([*(run.source for run in made.with_inner().values()), *declared])
    numbered = {
        name: f"column {place}"
        for place, name in enumerate(rows.columns, 1)
        if not re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", written)
    }
    about = (made.id, state.head, made.inputs, rows.schema)
    return Capture("result", *about, pieces, gaps, notes, output=output, numbered=numbered)


def require_sound(
    types: pl.Schema, total: str | None, volume: Sequence[int] | None, not_all_null: Sequence[str]
) -> None:
    if unknown := [name for name in (total, *not_all_null) if name and name not in types]:
        raise LabError(f"there is no column {unknown[0]}; there are {', '.join(types)}")
    if total and not (types[total].is_integer() or types[total].is_decimal()):
        raise LabError(f"{total} holds {types[total]} values, and only integers and decimals have an exact total")
    if volume is not None and (len(volume) != 2 or not 0 <= volume[0] <= volume[1]):
        raise LabError(f"volume is the fewest and the most records to expect, not {volume}")


def inspect(
    tally: ColumnTally, total: str | None, volume: Sequence[int] | None, not_all_null: Sequence[str]
) -> list[Check]:
    """With no summed column, the rows are judged by their decimal and float columns."""
    fractional = [name for name, dtype in tally.types.items() if dtype.is_decimal() or dtype.is_float()]
    checks = tally.checks([total] if total else fractional, not_all_null, volume)
    if total and (missing := tally.nulls[total]):
        message = f"{total} is missing in {missing:,} of {tally.valid:,} rows, which the total leaves out"
        checks.append(Check("missing", "hold", message, str(missing), "0"))
    return checks


class Spill(ExitStack):
    """A Parquet file that is written from pieces. They wait in the store, so a sweep or purge finds any left behind."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._files = files
        self._pieces: list[Path] = []

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height or not self._pieces:  # the first gives the columns
            self._pieces.append(self.enter_context(removing(self._files.blobs.scratch())))
            rows.write_ipc(self._pieces[-1], compression="lz4")

    def write(self, target: Path | BinaryIO) -> None:
        pl.scan_ipc(self._pieces, glob=False).sink_parquet(target)


def prepare(
    context: Context,
    capture: Capture,
    where: Where,
    name: str | None,
    format: send.Format,
    total: str | None,
    volume: Sequence[int] | None,
    not_all_null: Sequence[str],
) -> Export:
    """Every call makes a new export, numbered within its name. Capture and prepare inside one `persist`."""
    series = name or capture.source.partition("@")[0] + ("-totals" if capture.kind == "totals" else "")
    if not re.fullmatch(r"\w[\w.-]{0,79}", series) or re.search(r"(?i)\.(ctl|control)", series):
        raise LabError(f"{series!r} cannot name an export: use up to 80 letters, digits, dots, - and _, and no .ctl")
    if format not in ("csv", "parquet"):
        raise LabError(f"an export is csv or parquet, not {format!r}")
    total = total or capture.total
    require_sound(capture.types, total, volume, not_all_null)
    total = total and capture.numbered.get(total, total)
    not_all_null = [capture.numbered.get(column, column) for column in not_all_null]
    tally = ColumnTally(capture.types.to_frame().rename(capture.numbered).schema, [total] if total else [])
    with_records: dict[str, None] = {}  # the batches that have one in it
    formulas: list[int] = []  # of each piece, the cells that were given an apostrophe

    def write_data(path: Path) -> None:
        """One pass also gathers the rows' origins, and measures them."""
        with path.open("wb") as file, Spill(context.files) as parquet:
            for rows, origin in capture.pieces:
                if capture.kind == "records":
                    with_records.update(dict.fromkeys(origin["_batch"].unique(maintain_order=True)))
                origins.add(segments.with_offsets(origin, first_row=tally.valid))
                tally.add(rows.rename(capture.numbered))
                if format == "csv":
                    formulas.append(send.write_csv(rows, file))
                else:
                    parquet.add(rows)
            if format == "parquet":
                parquet.write(file)

    with Spill(context.files) as origins:
        payloads = {"data": context.files.put_written(write_data), "origin": context.files.put_written(origins.write)}
    asked = {column: "" if cell is None else str(cell) for column, cell in where.items()}
    payloads["where"] = context.files.put(msgspec.json.encode(asked))
    measured, checks = tally.measurements(total), inspect(tally, total, volume, not_all_null)
    checks.append(Check("complete", "hold" if capture.gaps else "pass", " ".join(capture.gaps)))
    if changed := sum(formulas):
        said = f"An apostrophe was put before {counted(changed, 'cell')} that a spreadsheet would run as a formula."
        checks.append(Check("formula", "note", f"{said} `--format parquet` keeps text as it is.", str(changed)))
    # Totals outlive a purge, so they can still be exported after one.
    used = (batch for used in capture.inputs.values() for batch in used.batches)
    batches = tuple(dict.fromkeys(batch for batch in used if batch not in context.state.purged))
    if with_records:
        batches = tuple(with_records)
    elif capture.kind == "result":
        batches = context.state.derived[capture.source].batches

    def decide(state: State) -> list[AnyEntry]:
        earlier = [entry for _, entry in state.log(Exported) if entry.name == series]
        identity = f"{series}.{len(earlier) + 1}"
        # A discarded export never left, so it must not show as a gap at the recipient.
        numbers = (entry.control.sequence or 0 for entry in earlier if status_of(state, entry) != "discarded")
        control = Control(
            supplier_id=identity,
            sequence=max(numbers, default=0) + 1,
            file=f"{identity}.{format}",
            sha256=payloads["data"],
            records=measured.records,
            total=measured.total,
            business_date=capture.effective,
        )
        return [
            Exported(
                id=identity,
                name=series,
                kind=capture.kind,
                source=capture.source,
                output=capture.output,
                pinned=capture.pinned,
                inputs=capture.inputs,
                batches=batches,
                notes=tuple(capture.notes),
                control=control,
                measurements=measured,
                checks=tuple(checks),
                payloads=payloads,
                retained={"control": context.files.put(msgspec.json.encode(control) + b"\n")},
            )
        ]

    commit = context.ledger.commit(decide)
    assert commit and isinstance(commit.entries[0], Exported)
    return Export(context, commit.entries[0])
