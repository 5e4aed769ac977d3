"""Compare one output version of any pipeline with the oracle: the exact event set, and every total.

An observation holds a count and a digest for each side, so it is as small at a million records as at ten, and
`verdict` needs nothing else. The first offending rows are kept too, to say where the sides differ.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from itertools import product
from typing import Any, Literal

import polars as pl
import polars_hash

from lab.trials.oracle import Tally
from lab.trials.oracle.tally import EXACT, MISSING, SEPARATOR, spell

Frame = pl.DataFrame | pl.LazyFrame
Verdict = Literal["pass", "fail", "unknown"]
Observation = dict[str, Any]

SHOWN_ROWS = 20
KINDS, SIDES = ("events", "totals"), ("expected", "found")


@dataclass(frozen=True)
class Reconciliation:
    """`observation` is plain JSON."""

    observation: Observation

    @property
    def verdict(self) -> Verdict:
        return verdict(self.observation)[0]

    def __repr__(self) -> str:
        return ": ".join(verdict(self.observation))

    def differences(self, kind: str) -> pl.DataFrame:
        """The first rows of the "events" or the "totals" that only one side has."""
        return pl.DataFrame(self.observation.get(kind, {}).get("differences", []))


def reconcile(
    expected: Tally, records: Frame | Iterable[Frame], totals: pl.DataFrame | None, *, private: bool = False
) -> Reconciliation:
    """Compare a pipeline's typed `records` and its `totals` with the oracle's.

    `records` is one frame or several in turn; lazy ones are streamed. Further columns are ignored, and a timestamp
    with no zone is taken as UTC. `totals` has the `by` columns, `period`, `total` and `records`, or is None for a feed
    that declares none. A `private` observation holds only counts, and digests that take every record to guess.
    """
    frames = [records] if isinstance(records, pl.DataFrame | pl.LazyFrame) else records
    events = _compare(expected.columns, expected.events, expected.digest, None if private else expected.lines, frames)

    has_totals = totals is not None or bool(expected.totals)
    totals = pl.DataFrame() if totals is None else totals
    if totals.height:
        totals = totals.with_columns(_without_trailing_zeros(pl.col("total").cast(pl.String)))
    columns, listed = [*expected.by, "records", "total"], None if private else expected.total_lines
    sums = _compare(columns, len(expected.totals), expected.totals_digest, listed, [totals])
    if private:
        # A plain digest of a few totals would give them away to anyone who tried every likely amount.
        for side in (*events.values(), *sums.values()):
            side["digest"] = hashlib.sha256(f"{expected.digest} {side['digest']}".encode()).hexdigest()
    else:
        found = _grand_total(totals["total"] if totals.height else [])
        sums["grand_total"] = {"expected": _grand_total(total for _, total in expected.totals.values()), "found": found}
    return Reconciliation({"events": events, "totals": sums} if has_totals else {"events": events})


def undecided(reason: object) -> Reconciliation:
    """What to record when the oracle has no opinion."""
    return Reconciliation({"undecided": str(reason)})


def verdict(observation: Observation) -> tuple[Verdict, str]:
    """Derive the verdict, and its reason, from a saved observation."""
    if "undecided" in observation:
        return "unknown", observation["undecided"]
    sides = {kind: (observation[kind]["expected"], observation[kind]["found"]) for kind in KINDS if kind in observation}
    faults = [
        f"the {kind} differ ({expected['rows']:,} expected, {found['rows']:,} found)"
        for kind, (expected, found) in sides.items()
        if expected != found
    ]
    if faults:
        return "fail", " and ".join(faults)
    if not observation["events"]["found"]["rows"]:
        return "unknown", "neither side holds an event, so nothing was compared"
    compared = " and ".join(f"{found['rows']:,} {kind}" for kind, (_, found) in sides.items())
    return "pass", f"{compared} equal the oracle's"


def observations(results: Mapping[str, Reconciliation]) -> pl.DataFrame:
    """A table for a pack, with a row for each named reconciliation.

    The only records and totals in it are the `differences` of one that failed and is not private.
    """
    schema: dict[str, type[pl.DataType]] = {"name": pl.String, "undecided": pl.String}
    rows = [{"name": name, "undecided": result.observation.get("undecided")} for name, result in results.items()]
    for kind, side in product(KINDS, SIDES):
        schema |= {f"{kind}_{side}": pl.Int64, f"{kind}_{side}_digest": pl.String}
        for row, result in zip(rows, results.values(), strict=True):
            if seen := result.observation.get(kind, {}).get(side):
                row |= {f"{kind}_{side}": seen["rows"], f"{kind}_{side}_digest": seen["digest"]}
    for row, result in zip(rows, results.values(), strict=True):
        if differences := {kind: found.to_dicts() for kind in KINDS if (found := result.differences(kind)).height}:
            schema["differences"], row["differences"] = pl.String, json.dumps(differences, ensure_ascii=False)
    return pl.DataFrame(rows, schema)


def reconciled(table: pl.DataFrame) -> tuple[Verdict, str, pl.DataFrame]:
    """The check of a table of `observations`: the worst of their verdicts, and the rows that failed."""
    verdicts = []
    for row in table.iter_rows(named=True):
        observation: Observation = {
            kind: {side: {"rows": row[f"{kind}_{side}"], "digest": row[f"{kind}_{side}_digest"]} for side in SIDES}
            for kind in KINDS
            if row[f"{kind}_found"] is not None
        }
        verdicts.append((row["name"], *verdict(row if row["undecided"] is not None else observation)))
    worst = min((found for _, found, _ in verdicts), key=("fail", "unknown", "pass").index)
    reasons = [f"{name}: {reason}" for name, found, reason in verdicts if found == worst]
    figure = "; ".join(reasons[:3]) + (f"; and {len(reasons) - 3:,} more" if len(reasons) > 3 else "")
    return worst, figure, table.filter(pl.Series([found == "fail" for _, found, _ in verdicts]))


def _compare(
    columns: list[str], rows: int, digest: int, lines: list[str] | None, frames: Iterable[Frame]
) -> Observation:
    """The oracle's count and digest beside those of these frames. With its `lines`, also where the sides differ."""
    hashed = polars_hash.col("line").chash.sha2_256().str.head(16).str.to_integer(base=16, dtype=pl.UInt64)
    parts: Iterable[pl.LazyFrame] = (_lines(frame.lazy(), columns) for frame in frames)
    parts = parts if lines is None else list(parts)
    sums = [part.select(pl.len(), hashed.cast(pl.Int128).sum()).collect(engine="streaming").row(0) for part in parts]
    expected = {"rows": rows, "digest": f"{digest:x}"}
    found = {"rows": sum(count for count, _ in sums), "digest": f"{sum(part for _, part in sums):x}"}
    if lines is None or expected == found:
        return {"expected": expected, "found": found}
    return {"expected": expected, "found": found, "differences": _differences(columns, lines, parts)}


def _lines(frame: pl.LazyFrame, columns: list[str]) -> pl.LazyFrame:
    """Each row as the oracle spells it."""
    schema = frame.collect_schema()
    if set(columns) - set(schema):
        # A pipeline that lacks a column matches no line, unless it has no rows either.
        return pl.LazyFrame({"line": [""] * frame.select(pl.len()).collect().item()}, {"line": pl.String})
    cells = [_spell(pl.col(name), schema[name]).fill_null(MISSING) for name in columns]
    return frame.select(line=pl.concat_str(cells, separator=SEPARATOR))


def _spell(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if isinstance(dtype, pl.Datetime):
        return column.dt.convert_time_zone("UTC").dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
    text = column.cast(pl.String)
    return _without_trailing_zeros(text) if dtype.is_decimal() else text


def _without_trailing_zeros(text: pl.Expr) -> pl.Expr:
    trimmed = text.str.strip_chars_end("0").str.strip_suffix(".")
    return pl.when(text.str.contains(".", literal=True)).then(trimmed).otherwise(text)


def _differences(columns: list[str], lines: list[str], parts: Iterable[pl.LazyFrame]) -> list[dict[str, str | None]]:
    expected = Counter(lines)
    found = Counter(line for part in parts for line in part.collect()["line"])
    sides = {"oracle": expected - found, "pipeline": found - expected}
    rows = sorted((line, side) for side, only in sides.items() for line in only.elements())[:SHOWN_ROWS]
    cells = [(side, [None if cell == MISSING else cell for cell in line.split(SEPARATOR)]) for line, side in rows]
    return [{"only in": side} | dict(zip(columns, values, strict=False)) for side, values in cells]


def _grand_total(totals: Iterable[Any]) -> str | None:
    amounts = [Decimal(total) for total in totals if total is not None]
    return spell(reduce(EXACT.add, amounts)) if amounts else None
