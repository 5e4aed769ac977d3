"""What differs between two packs. Results are compared by digest, and timings only as ratios."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import polars as pl
import polars.selectors as cs

from lab.errors import LabError
from lab.evidence import checks, model, tables, verify
from lab.evidence.model import NotebookRun


class Comparison(NamedTuple):
    """`differs` is a result that did not reproduce. `changed` is a circumstance that may explain one.

    A table is `unknown` if the two agree as they are kept, and scrubbing may have hidden a difference.
    """

    status: Literal["same", "differs", "unknown", "changed", "ratio"]
    kind: str
    name: str
    detail: str = ""


def compare(a: Path, b: Path) -> list[Comparison]:
    first, second = verify.intact(a), verify.intact(b)
    items = [
        *_changes("code", "", msgspec.structs.asdict(first.code), msgspec.structs.asdict(second.code)),
        *_changes("package", "", first.packages, second.packages),
        *_changes("machine", "", msgspec.structs.asdict(first.machine), msgspec.structs.asdict(second.machine)),
    ]
    runs, others = ({run.name: run for run in manifest.runs} for manifest in (first, second))
    for name in runs | others:
        if name in runs and name in others:
            items += _run(a, runs[name], b, others[name])
        else:
            items.append(Comparison("differs", "run", name, _only(name in runs)))
    return items


def _run(a: Path, first: NotebookRun, b: Path, second: NotebookRun) -> Iterator[Comparison]:
    yield from _changes("parameter", f"{first.name}/", first.parameters, second.parameters)
    if first.source_sha256 and second.source_sha256 and first.source_sha256 != second.source_sha256:
        yield Comparison("changed", "notebook", first.name, "its code cells, or the modules beside it, were edited")
    if first.error != second.error:
        yield Comparison("differs", "run", first.name, f"{first.error or 'complete'} -> {second.error or 'complete'}")
    elif first.error:
        yield Comparison("same", "run", first.name, f"failed in both: {first.error}")
    old, new = model.experiment(a, first), model.experiment(b, second)
    yield from _changes("file", f"{first.name}/", old.attached, new.attached)
    yield from _changes("answer", "", {first.name: old.answer}, {first.name: new.answer})
    for name, table in (old.tables | new.tables).items():
        label = f"{first.name}/{name}"
        if name not in old.tables or name not in new.tables:
            status: Any = "differs" if table.kind == "observations" else "changed"
            yield Comparison(status, "data", label, _only(name in old.tables))
            continue
        paths = a / first.name / old.tables[name].path(name), b / second.name / table.path(name)
        if table.kind == "timings":
            yield from _ratios(label, *map(tables.read, paths))
        elif "observations" in (table.kind, old.tables[name].kind):
            if table.digest != old.tables[name].digest:
                yield Comparison("differs", "data", label, _difference(*map(tables.read, paths)))
            elif table.scrubbed or old.tables[name].scrubbed:
                yield Comparison("unknown", "data", label, "equal as kept, but paths or names were cut from its values")
            else:
                yield Comparison("same", "data", label, f"sha256 {table.digest[:12]}")
    for id, claim in (old.claims | new.claims).items():
        was, now = (found.claims[id].verdict if id in found.claims else "not run" for found in (old, new))
        # A bar is a matter of timing, so meeting it on one machine and not on another is no failure to reproduce.
        status = "same" if was == now else "changed" if claim.bar or "missed" in (was, now) else "differs"
        yield Comparison(status, "claim", f"{first.name}/{id}", now if was == now else f"{was} -> {now}")


def _changes(kind: str, prefix: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Comparison]:
    for name in {**old, **new}:
        if repr(old.get(name)) != repr(new.get(name)):
            yield Comparison("changed", kind, prefix + name, f"{old.get(name)} -> {new.get(name)}")


def _only(in_first: bool) -> str:
    return f"only in the {'first' if in_first else 'second'} pack"


def _difference(old: pl.DataFrame, new: pl.DataFrame) -> str:
    try:
        _, figure, rows = checks.equal(new, old)
    except LabError:
        return "its columns or their types changed"
    return f"{figure}; first: {rows.drop(rows.columns[0]).row(0, named=True)}" if rows.height else "its types changed"


def _ratios(label: str, old: pl.DataFrame, new: pl.DataFrame) -> Iterator[Comparison]:
    """Second over first, for each measure, among rows that agree in their text columns."""
    shared = [name for name in old.columns if old.schema[name] == new.schema.get(name)]
    cases = old.select(shared).select(cs.string() | cs.boolean()).columns
    for measure in old.select(shared).select(cs.float() | (cs.integer() & cs.ends_with("_bytes"))).columns:
        first, second = (
            frame.group_by(case=pl.struct(cases) if cases else pl.lit(0)).agg(value=pl.col(measure).median())
            for frame in (old, new)
        )
        ratios = first.join(second, "case").select(pl.col("value_right") / pl.col("value")).to_series()
        ratios = ratios.filter(ratios.is_finite())
        if len(ratios):
            low, middle, high = (ratios.quantile(share, "linear") for share in (0, 0.5, 1))
            spread = f" ({low:.2f} to {high:.2f} over {len(ratios)} cases)" if len(ratios) > 1 else ""
            yield Comparison("ratio", "timing", f"{label}/{measure}", f"{middle:.2f} times the first{spread}")
