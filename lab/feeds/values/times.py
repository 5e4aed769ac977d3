"""Dates and timestamps as people write them."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import polars as pl

from lab import thresholds, zones
from lab.feeds.values.numerals import judged, plain_digits

ORDERS = ("dmy", "mdy")
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: n for n, name in enumerate(_NAMES.split(), 1) for size in (3, 9)} | {"sept": 9}
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEKDAYS = {name[:size]: n for n, name in enumerate(_DAYS) for size in (3, 9)}

_DAY, _YEAR, _MONTH = r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<y>\d{4}|\d\d)", r"(?P<m>[a-z]+)\.?"
_FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        r"(?P<y>\d{4})(?P<gap>[-/.])(?P<m>\d\d?)(?P=gap)(?P<d>\d\d?)",
        r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)",
        r"(?P<y>\d{4})年(?P<m>\d\d?)月(?P<d>\d\d?)日",
        rf"(?P<y>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}",
        rf"{_DAY}\.?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
        rf"{_MONTH}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
        rf"(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?)(?P=gap){_YEAR}",
    )
]
_CLOCK = (
    r"(?i)\A(?<day>.+?)(?:(?:T|,? +(?:at +)?)(?<hour>[0-9]{1,2}):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-5][0-9])(?:[.,](?<fraction>[0-9]+))?)? *(?<half>[AP]M)? *"
    r"(?<zone>Z|UTC|GMT|(?:UTC|GMT)?[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)?)?\z"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)


@lru_cache(20_000)
def _day(text: str, order: str) -> date | None:
    text = " ".join(text.lower().split())
    word, _, rest = text.partition(" ")
    weekday = _WEEKDAYS.get(word.rstrip(",."))
    found = next(filter(None, (form.fullmatch(text if weekday is None else rest) for form in _FORMS)), None)
    if not found:
        return None
    parts = found.groupdict()
    if "first" in parts:
        parts[order[0]], parts[order[1]] = parts["first"], parts["second"]
    year = int(parts["y"])
    if len(parts["y"]) == 2:
        year += 1900 if year >= 69 else 2000
    try:
        day = date(year, _MONTHS.get(parts["m"]) or int(parts["m"]), int(parts["d"]))
    except ValueError:
        return None
    return day if weekday in (None, day.weekday()) else None


def split(cells: pl.Series) -> pl.DataFrame:
    """The text of each cell's `day`, and the fields of its clock time if it has one."""
    return cells.to_frame("cell").select(plain_digits(pl.col("cell")).str.extract_groups(_CLOCK)).unnest("cell")


def days(texts: pl.Series, order: str) -> pl.Series:
    """Files repeat their dates, so each spelling is read once."""
    spellings = texts.unique().drop_nulls()
    found = pl.Series([_day(text, order) for text in spellings], dtype=pl.Date)
    return texts.replace_strict(spellings, found, default=None, return_dtype=pl.Date)


class Zone:
    def __init__(self, name: str, repeated_hour: str | None = None) -> None:
        self.name, self._repeated_hour = name, repeated_hour

    def instants(self, local: pl.Expr) -> pl.Expr:
        """Null for a time that the clocks skipped, and for one that they showed twice unless the contract chooses."""
        if self.name == "UTC":
            return local.dt.replace_time_zone("UTC")
        return local.map_batches(self._in_utc, pl.Datetime("us", "UTC"))

    def _in_utc(self, local: pl.Series) -> pl.Series:
        moments = zones.to_utc(local, self.name)
        if not self._repeated_hour:
            return moments
        # Under the offset of the day before, and of the day after. For a skipped time, these are the other way round.
        earlier, later = (zones.to_utc(local + step, self.name) - step for step in (timedelta(-1), timedelta(1)))
        chosen = earlier if self._repeated_hour == "earlier" else later
        return moments.fill_null(pl.select(pl.when(earlier < later).then(chosen)).to_series())


def _all_iso(cells: pl.Series, *, zoned: bool) -> pl.Series | None:
    """The timestamps, if every one is ISO 8601. pyarrow reads those twice as fast as polars, but all or none."""
    import pyarrow as pa

    # pyarrow would also take a bare hour or a bare date, which are shorter.
    if not (cells.str.len_bytes() >= len("2026-01-01T00:00:00") + zoned).all():
        return None
    kind = pa.timestamp("us", "UTC" if zoned else None)
    try:  # a chunk at a time, so that a bad cell ends the work early
        moments = pl.concat(pl.Series(chunk.to_arrow().cast(kind)) for chunk in cells.get_chunks())
    except pa.ArrowInvalid:
        return None
    years = pl.concat([moments.to_frame().min(), moments.to_frame().max()]).to_series().dt.year()
    return moments if years.is_between(1000, 9998).all() else None


def starts_iso(column: pl.Series) -> bool:
    return all(map(_ISO.fullmatch, column.drop_nulls().head(1)))


def quick(column: pl.Series, kind: str, timezone: Zone) -> pl.Expr:
    """At least the cells that have the ISO 8601 layout of the first few, and null for those that it leaves.

    polars would also take a leap second, a short or signed year and padded fields, so the layout is proved apart.
    """
    cells, sample = pl.col(column.name), column.drop_nulls().head(20)
    layouts = (found for found in map(_ISO.fullmatch, sample) if found and bool(found[1]) == (kind == "timestamp"))
    if not (layout := next(layouts, None)):
        return pl.lit(None, pl.Date if kind == "date" else pl.Datetime("us", "UTC"))
    gap, fraction, zone = layout.groups("")
    large = kind == "timestamp" and len(column) >= thresholds.LARGE_BLOCK_ROWS
    if large and (whole := _all_iso(column, zoned=bool(zone))) is not None:
        return pl.lit(whole) if zone else timezone.instants(pl.lit(whole))
    # The first and last years are left to the careful path, where an offset cannot carry them out of range.
    proved = (cells >= "1") & (cells < "9999")
    if gap == " " or fraction or len(zone) > 1:
        offset = "[+-](?:[01][0-9]|2[0-3]):[0-5][0-9]" if len(zone) > 1 else zone
        decimals = r"(?:\.[0-9]{1,6})?" if fraction else ""
        proved &= cells.str.contains(rf"\A....-[01].-[0-3].{gap}[0-2].:[0-5].:[0-5].{decimals}{offset}\z")
    else:
        proved &= (cells.str.len_bytes() == len(layout[0])) & ~cells.str.ends_with("60" + zone)
        proved &= ~cells.str.contains(" ", literal=True)
    if kind == "date":
        return pl.when(proved).then(cells.str.to_date("%Y-%m-%d", strict=False, cache=False))
    form = f"%Y-%m-%d{gap}%H:%M:%S{'%.f' if fraction else ''}{'%:z' if len(zone) > 1 else zone}"
    moments = pl.when(proved).then(cells.str.to_datetime(form, time_unit="us", strict=False, cache=False))
    return moments if len(zone) > 1 else (Zone("UTC") if zone else timezone).instants(moments)


def quick_local(column: pl.Series, orders: Sequence[str], timezone: Zone) -> pl.Expr:
    """The cells that are a day, on which these orders agree, and then a clock time as long as the first cell's."""
    clock = re.search(r" \d\d:\d\d(:\d\d)?\Z", "".join(column.drop_nulls().head(1)))
    if not clock:
        return pl.lit(None, pl.Datetime("us", "UTC"))
    first, *others = (days(column.str.head(-len(clock[0])), order) for order in orders)
    day, clocks = pl.lit(first), pl.col(column.name).str.tail(len(clock[0]))
    is_sure = pl.all_horizontal(day.dt.year().is_between(1000, 9998), *(day == pl.lit(other) for other in others))
    is_sure &= clocks.str.contains(r"\A (?:[01][0-9]|2[0-3])(?::[0-5][0-9])+\z")
    time = clocks.str.to_time(" %H:%M:%S" if clock[1] else " %H:%M", strict=False, cache=False)
    return timezone.instants(pl.when(is_sure).then(day.dt.combine(time, "us")))


def finish(parts: pl.DataFrame, day: pl.Series, kind: str, timezone: Zone) -> pl.DataFrame:
    """Days and clock fields as `value`, with the `rule` and `message` of each one that names no single instant."""
    hour, minute, second = (pl.col(name).cast(pl.Int64).fill_null(0) for name in ("hour", "minute", "second"))
    half, fraction = pl.col("half").str.to_uppercase(), pl.col("fraction").fill_null("")
    hours = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + (half == "PM").cast(pl.Int64) * 12)
    shift = pl.col("zone").str.replace_all("[^0-9]", "").str.pad_end(4, "0").cast(pl.Int64)
    sign = pl.when(pl.col("zone").str.contains("-", literal=True)).then(-1).otherwise(1)
    frame = parts.with_columns(
        day=day,
        on_clock=pl.when(half.is_null()).then(hour < 24).otherwise(hour.is_between(1, 12)),
        time_us=((hours * 60 + minute) * 60 + second) * 10**6 + fraction.str.pad_end(6, "0").str.head(6).cast(pl.Int64),
        offset_us=sign * (shift // 100 * 60 + shift % 100) * 60 * 10**6,
    )
    time_us, offset_us = pl.col("time_us"), pl.col("offset_us")
    faults = [(~pl.col("on_clock"), "type", "has no such time of day")]
    finer = fraction.str.slice(6).str.contains("[1-9]")
    if kind == "date":
        value = pl.col("day")
        timed = (time_us != 0) | (offset_us.fill_null(0) != 0) | finer
        faults.append((timed, "type", 'has a time of day; declare the column as type = "timestamp"'))
    else:
        local = pl.col("day").cast(pl.Datetime("us")).cast(pl.Int64) + time_us
        fixed = (local - offset_us).cast(pl.Datetime("us", "UTC"))
        frame = frame.with_columns(value=fixed.fill_null(timezone.instants(local.cast(pl.Datetime("us")))))
        value = pl.col("value")
        in_range = value.is_between(datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC))
        unclear = (
            f"does not exist or occurs twice in {timezone.name}; for the hour that occurs twice, "
            'set repeated_hour = "earlier" or "later" under [file]'
        )
        faults += [
            (finer, "scale", "is finer than a microsecond, and is never rounded"),
            (value.is_null(), "timezone", unclear),
            (~in_range, "range", "is outside the years 1 to 9999 in UTC"),
        ]
    return judged(frame, pl.col("day").is_not_null(), value, faults)
