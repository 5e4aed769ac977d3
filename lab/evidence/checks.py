"""Named checks: pure functions from saved tables to a verdict. A pack names a check and never supplies one.

A check takes its tables by position and its settings by keyword. It returns `(held, figure)`, where `held` is True,
False or None (or "pass", "fail", "unknown") and `figure` is one line for the report. A third item, a frame of the
offending rows, is optional. Checks need nothing from this package, so one in lab.trials takes only a line in CHECKS.
`lab verify` derives each figure again, so its wording is part of a pack's format.
"""

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

import duckdb
import polars as pl

from lab.errors import LabError
from lab.evidence.model import Claim, Verdict
from lab.quoting import quoted
from lab.trials.timing import ratios
from lab.wording import counted

CHECKS = {
    "all_true": "lab.evidence.checks:all_true",
    "convicted": "lab.trials.faults.verdict:convicted",
    "covered": "lab.trials.faults.verdict:covered",
    "equal": "lab.evidence.checks:equal",
    "median": "lab.evidence.checks:median",
    "median_ratio": "lab.evidence.checks:median_ratio",
    "paired_ratio": "lab.evidence.checks:paired_ratio",
    "reconciled": "lab.trials.reconcile:reconciled",
    "rows": "lab.evidence.checks:rows",
    "tabulated": "lab.trials.faults.verdict:tabulated",
    "withstood": "lab.trials.faults.verdict:withstood",
}

_VERDICTS: dict[object, Verdict] = {True: "pass", False: "fail", None: "unknown"}
_VERDICTS |= {verdict: verdict for verdict in _VERDICTS.values()}

TIMES = "\N{MULTIPLICATION SIGN}"


def narrowed(table: pl.DataFrame, where: Mapping[str, Any]) -> pl.DataFrame:
    tests = (pl.col(column).eq_missing(pl.lit(value)) for column, value in where.items())
    return table.filter(*tests) if where and table.height else table


def judge(claim: Claim, tables: Sequence[pl.DataFrame]) -> tuple[Verdict, str, pl.DataFrame | None]:
    """The verdict, figure and offending rows that these tables give the claim."""
    if claim.check not in CHECKS:
        raise LabError(f"no check is named {claim.check!r}; there are {', '.join(sorted(CHECKS))}")
    # A later table that lacks the columns is one that the first refers to, and is kept whole.
    applies = [not place or claim.where.keys() <= {*table.columns} for place, table in enumerate(tables)]
    tables = [narrowed(table, claim.where) if narrow else table for table, narrow in zip(tables, applies, strict=True)]
    if all(table.is_empty() for table in tables):
        return "unknown", "nothing was observed", None
    held, figure, *offending = resolve_name(CHECKS[claim.check])(*tables, **claim.settings)
    verdict = _VERDICTS[held]
    if verdict == "fail" and claim.bar:
        verdict = "missed"
    elif verdict == "pass" and claim.cause:
        verdict = "finding"
    return verdict, figure, offending[0] if offending else None


def reconciliation(columns: Sequence[str]) -> str:
    names = ", ".join(quoted(column) for column in columns)
    return f"""\
-- The rows that one side has more often than the other. None means that the tables are equal.
SELECT 'found' AS only_in, * FROM (SELECT {names} FROM found EXCEPT ALL SELECT {names} FROM expected)
UNION ALL
SELECT 'expected', * FROM (SELECT {names} FROM expected EXCEPT ALL SELECT {names} FROM found)
ORDER BY ALL;
"""


def standalone(paths: Sequence[str], columns: Sequence[str], where: Mapping[str, Any]) -> str:
    """The reconciliation as a script for a reader to run. `lab verify` never reads it."""
    tests = [f"{quoted(name)} IS NOT DISTINCT FROM {duckdb.ConstantExpression(value)}" for name, value in where.items()]
    clause = f" WHERE {' AND '.join(tests)}" if tests else ""
    views = [
        f"CREATE VIEW {side} AS FROM '{path}'{clause};\n"
        for side, path in zip(("found", "expected"), paths, strict=True)
    ]
    return "".join(["-- For DuckDB, started in the folder above this one.\n", *views, reconciliation(columns)])


def equal(found: pl.DataFrame, expected: pl.DataFrame) -> tuple[bool, str, pl.DataFrame]:
    """Both tables hold the same rows, each as often, in any order."""
    # A table made from no rows has no types to compare.
    found = expected.clear() if found.is_empty() else found
    expected = found.clear() if expected.is_empty() else expected
    if (left := _types(found)) != (right := _types(expected)):
        raise LabError(f"only tables with the same columns and types compare exactly; found {left}, expected {right}")
    with duckdb.connect(config={"enable_external_access": False}) as database:
        database.register("found", found.to_arrow())
        database.register("expected", expected.to_arrow())
        different = database.sql(reconciliation(found.columns)).pl()
    if different.height:
        extra = (different.to_series() == "found").sum()
        missing = different.height - extra
        return False, f"{extra:,} unexpected and {missing:,} missing of {counted(expected.height, 'row')}", different
    size = found["rows"].sum() if found.columns == ["rows", "sha256"] else found.height
    return True, f"{counted(int(size), 'row')} compared, none different", different


def all_true(table: pl.DataFrame, *, column: str, rows: int | None = None) -> tuple[bool | None, str, pl.DataFrame]:
    """A boolean column is true throughout, in `rows` rows if that is given. A null is a case left undecided."""
    values = table[column]
    if values.dtype not in (pl.Boolean, pl.Null):
        raise LabError(f"all_true needs a boolean column, and {column} is {values.dtype}")
    values = values.cast(pl.Boolean)
    figure = f"held in {values.sum():,} of {table.height:,}"
    offending = table.filter(~values.fill_null(False))
    if rows not in (None, table.height):
        return False, f"{figure}; expected {counted(rows, 'row')}", offending
    undecided = f", {values.null_count():,} undecided" if values.has_nulls() else ""
    return values.all(ignore_nulls=False), figure + undecided, offending


def rows(table: pl.DataFrame, *, expected: int) -> tuple[bool, str]:
    """The table has this many rows."""
    return table.height == expected, f"{counted(table.height, 'row')}, expected {expected:,}"


def median(
    table: pl.DataFrame, *, column: str, unit: str = "", each: str = "run", **bar: float | None
) -> tuple[bool | None, str]:
    """The median of a measurement is within a bar. `each` says what a row is."""
    values, unit = table[column].cast(pl.Float64), unit if unit in ("", TIMES) else f" {unit}"
    meets, stated = _bar(unit, **bar)
    if unmeasured := _unmeasured(values, each):
        return None, unmeasured
    low, middle, high = (float(values.quantile(share, "linear") or 0) for share in (0, 0.5, 1))
    spread = f"median of {len(values):,} {each}s, {number(low)} to {number(high)}" if len(values) > 1 else f"1 {each}"
    return meets(middle), f"{number(middle)}{unit} ({spread}); {stated}"


def median_ratio(table: pl.DataFrame, *, subject: str, baseline: str, **bar: float | None) -> tuple[bool | None, str]:
    """The median of subject / baseline is within a bar, however wide its spread. Format 1 packs name this check."""
    return median(table.select(ratio=table[subject] / table[baseline]), column="ratio", unit=TIMES, each="pair", **bar)


def paired_ratio(table: pl.DataFrame, *, subject: str, baseline: str, **bar: float | None) -> tuple[bool | None, str]:
    """Each row pairs two timings. The whole interval of their median ratio lies on one side of the bar."""
    meets, stated = _bar(TIMES, **bar)
    if unmeasured := _unmeasured((table[subject] / table[baseline]).cast(pl.Float64), "pair"):
        return None, unmeasured
    ratio, low, high, count = ratios.summarised(table, subject, baseline).row(0)
    middle = f"{number(ratio)}{TIMES} (median of {counted(count, 'pair')}"
    if low is None:
        return None, f"{middle}, too few for an interval); {stated}"
    held = meets(low) if meets(low) == meets(high) else None
    return held, f"{middle}, {ratios.CONFIDENCE:.0%} interval {number(low)} to {number(high)}); {stated}"


def _bar(unit: str, at_most: float | None = None, at_least: float | None = None) -> tuple[Callable[[float], bool], str]:
    """Whether a value meets the bar, and the bar in words."""
    if at_most is not None and at_least is None:
        return lambda value: value <= at_most, f"bar: at most {at_most:,}{unit}"
    if at_least is not None and at_most is None:
        return lambda value: value >= at_least, f"bar: at least {at_least:,}{unit}"
    raise LabError("give one bar: at_most or at_least")


def _unmeasured(values: pl.Series, sample: str) -> str | None:
    """Dropping the runs that did not finish would flatter the median."""
    missing = len(values) - values.is_finite().sum()
    return f"{missing:,} of {len(values):,} {sample}s have no measurement" if missing else None


def number(value: float) -> str:
    """A measurement as claims and figures both write it."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _types(table: pl.DataFrame) -> dict[str, str]:
    """Types, as far as a difference would make DuckDB cast, which can round."""

    def kind(dtype: pl.DataType) -> str:
        if isinstance(dtype, pl.Decimal):
            return f"exact, scale {dtype.scale}"
        if isinstance(dtype, pl.Datetime):
            return f"{'instant' if dtype.time_zone else 'local time'} in {dtype.time_unit}"
        return "exact, scale 0" if dtype.is_integer() else str(dtype)

    return {name: kind(dtype) for name, dtype in table.schema.items()}
