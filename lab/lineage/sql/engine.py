"""DuckDB as this package runs it: shut off from files and the network, with exact division, giving polars frames."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import duckdb
import polars as pl
import polars.selectors as cs
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from lab import thresholds, zones
from lab.errors import LabError
from lab.lineage.sql.syntax import RESERVED, too_deep
from lab.quoting import literal, quoted

# Types that Arrow or polars would refuse, or change. They are given as DuckDB writes them.
AS_TEXT = {"interval", "uhugeint", "bignum", "bit", "time with time zone", "union", "variant", "enum", "geometry"}
NESTED = {"list", "array", "struct", "tuple", "map"}
DAY = 86_400  # seconds
DAYS = 95_000_000  # polars' calendar ends about this far from 1970
# The largest number that polars takes for each Arrow type. DuckDB's infinity is the largest that the type can store.
LARGEST = {
    pa.date32(): DAYS,
    pa.timestamp("s"): DAYS * DAY,
    pa.timestamp("ms"): DAYS * DAY * 10**3,
    pa.timestamp("us"): DAYS * DAY * 10**6,
    pa.timestamp("ns"): 2**63 - 2,
    pa.time64("us"): DAY * 10**6 - 1,
    pa.time64("ns"): DAY * 10**9 - 1,
    pa.decimal128(38): 10**38 - 1,  # a HUGEINT comes as this, and may have 39 digits
}

# `quotient` works on whole numbers: each operand's digits, and how many of them follow the point.
MACROS = f"""
CREATE MACRO {RESERVED}_digits(x) AS CASE
    WHEN regexp_matches(typeof(x), '^(DECIMAL|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|"NULL")')
    THEN CAST(replace(CAST(x AS VARCHAR), '.', '') AS HUGEINT)
    ELSE error('quotient takes integers and decimals, and was given a ' || typeof(x)) END;
CREATE MACRO {RESERVED}_scale(x) AS coalesce(TRY_CAST(regexp_extract(typeof(x), ',(\\d+)', 1) AS INTEGER), 0);
CREATE MACRO {RESERVED}_ten(n) AS CAST('1' || repeat('0', greatest(n, 0)) AS HUGEINT);
CREATE MACRO {RESERVED}_away(whole, rest, divisor, negative, rounding) AS CASE rounding
    WHEN 'half_even' THEN rest > divisor - rest OR (rest = divisor - rest AND whole % 2 = 1)
    WHEN 'half_up' THEN rest >= divisor - rest
    WHEN 'half_down' THEN rest > divisor - rest
    WHEN 'down' THEN false
    WHEN 'up' THEN rest > 0
    WHEN 'floor' THEN rest > 0 AND negative
    WHEN 'ceiling' THEN rest > 0 AND NOT negative
    ELSE error('quotient rounds by half_even, half_up, half_down, down, up, floor or ceiling') END;
CREATE MACRO {RESERVED}_divided(n, d, negative, rounding) AS CASE
    WHEN d = 0 AND n IS NOT NULL THEN error('quotient was given a divisor of zero')
    WHEN d <> 0 THEN (n // d + CAST({RESERVED}_away(n // d, n % d, d, negative, rounding) AS INTEGER))
        * CASE WHEN negative THEN -1 ELSE 1 END END;
CREATE MACRO quotient(amount, divisor, scale, rounding) AS
    CAST({RESERVED}_divided(
        abs({RESERVED}_digits(amount)) * {RESERVED}_ten(scale + {RESERVED}_scale(divisor) - {RESERVED}_scale(amount)),
        abs({RESERVED}_digits(divisor)) * {RESERVED}_ten({RESERVED}_scale(amount) - {RESERVED}_scale(divisor) - scale),
        (amount < 0) <> (divisor < 0),
        rounding
    ) AS DECIMAL(38, 0))
    * round(CAST(CASE WHEN scale BETWEEN 0 AND 18 THEN '1e-' || scale
        ELSE error('quotient takes a scale from 0 to 18') END AS DECIMAL(19, 18)), scale);
"""


def connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "python_enable_replacements": False})
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")  # which would go to standard output
    return connection


def set_zone(connection: duckdb.DuckDBPyConnection, name: str) -> None:
    try:
        zones.zone(name)
    except KeyError:
        raise LabError(f"{name!r} is no time zone; give one of IANA's names, such as Europe/Paris") from None
    connection.execute(f"SET TimeZone = {literal(name)}")


def confine(connection: duckdb.DuckDBPyConnection, paths: Sequence[str], spill: str) -> None:
    """From now on the connection reads these files only, and what outgrows its memory goes to the folder `spill`."""
    connection.execute(f"SET memory_limit = {literal(os.environ.get('LAB_SQL_MEMORY', thresholds.SQL_MEMORY))}")
    connection.execute(f"SET temp_directory = {literal(spill)}")
    connection.execute(f"SET allowed_paths = [{', '.join(map(literal, dict.fromkeys(paths)))}]")
    connection.execute("SET enable_external_access = false")


def define_quotient(connection: duckdb.DuckDBPyConnection, query: str = "quotient") -> None:
    """Unless the query has no use for it."""
    if "quotient" in query.lower():
        connection.execute(MACROS.replace("CREATE MACRO", "CREATE OR REPLACE MACRO"))


@contextmanager
def failing_clearly() -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        cause = str(error).partition("\n")[0]
        raise LabError(f"the query failed: {cause} Allow it more, as in LAB_SQL_MEMORY=8GB.") from error
    except duckdb.Error as error:
        message = str(error)
        if RESERVED in message:  # the line that DuckDB quotes is not the user's
            message = re.split(r"\n+(?:LINE \d+:|Candidate)| when casting from source column", message)[0]
            message = re.sub(rf"{RESERVED}\w*", "…", message)
        raise LabError(f"the query failed: {message}") from error
    except RecursionError:
        raise too_deep() from None


def _needs_text(dtype: DuckDBPyType) -> bool:
    if dtype.id in NESTED:
        return any(_needs_text(child) for _, child in dtype.children if isinstance(child, DuckDBPyType))
    return dtype.id in AS_TEXT


def is_float(dtype: DuckDBPyType) -> bool:
    return dtype.id in ("float", "double")


def portable(value: str, dtype: DuckDBPyType) -> str:
    """An expression in a type that a frame holds unchanged."""
    return f"CAST({value} AS VARCHAR)" if _needs_text(dtype) else value


def _is_out_of_range(values: pa.Array) -> bool:
    """Whether polars would wrap, blank or round a value, or fail on it later."""
    kind = values.type
    if pa.types.is_struct(kind):
        return any(map(_is_out_of_range, values.flatten()))
    if pa.types.is_nested(kind):
        return _is_out_of_range(values.values)
    if pa.types.is_timestamp(kind):
        kind = pa.timestamp(kind.unit)  # in any zone
    if kind not in LARGEST:
        return False
    stored = values if pa.types.is_decimal(kind) else values.view(f"int{kind.bit_width}")
    return not pl.Series(stored).to_physical().is_between(-LARGEST[kind], LARGEST[kind]).all()


def frame_of(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    types = relation.types
    if any(map(_needs_text, types)) or len({each.lower() for each in relation.columns}) < len(types):
        named = enumerate(zip(relation.project("*").columns, types, strict=True), 1)  # numbers a repeated name
        relation = relation.project(", ".join(f"{portable(f'#{n}', t)} AS {quoted(each)}" for n, (each, t) in named))
    table = relation.to_arrow_table()
    frame = cast(pl.DataFrame, pl.from_arrow(table, rechunk=False))
    for each, dtype, column in zip(frame.columns, types, table.columns, strict=True):
        if dtype.id == "uhugeint":
            frame = frame.with_columns(frame[each].cast(pl.UInt128))
        elif any(map(_is_out_of_range, column.chunks)):
            if dtype.id != "hugeint":
                raise LabError(f"{each} has an infinite or out-of-range value; cast it, as in {quoted(each)}::VARCHAR")
            frame = frame.with_columns(frame[each].to_physical())
    return frame.with_columns(cs.datetime(time_zone="*").dt.convert_time_zone("UTC"))
