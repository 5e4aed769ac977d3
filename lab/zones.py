"""Time-zone rules, from the tzdata package alone, so that no machine's or library's own rules decide a period."""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import tzdata

if TYPE_CHECKING:
    import polars as pl

VERSION: str = tzdata.IANA_VERSION
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_S = 86_400
_DAYS = range(-719_160, 2_932_895)  # the years 1 to 9999, less the ends that an offset could carry beyond them


@cache
def zone(name: str) -> ZoneInfo:
    """Raises KeyError for a name that IANA does not have."""
    if name not in (files(tzdata) / "zones").read_text().split():
        raise KeyError(name)
    with (files(tzdata) / "zoneinfo" / name).open("rb") as file:
        return ZoneInfo.from_file(file, name)


def local(instants: "pl.Expr", name: str) -> "pl.Expr":
    """`to_local`, as an expression."""
    import polars as pl

    if name == "UTC":
        return instants.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return instants.map_batches(partial(to_local, name=name), pl.Datetime("us"), is_elementwise=True)


def to_local(instants: "pl.Series", name: str) -> "pl.Series":
    """What the zone's clocks showed at these instants, as times with no zone."""
    import polars as pl

    moments = instants.dt.epoch("us")
    return (moments + _offsets_us(moments, name)).cast(pl.Datetime("us"))


def to_utc(clock_times: "pl.Series", name: str) -> "pl.Series":
    """The instants at which the zone's clocks showed these times; null for one that they skipped or showed twice."""
    import polars as pl

    shown = clock_times.dt.epoch("us")
    # Only the offsets in force a day before and a day after can apply.
    early, late = (shown - _offsets_us(shown + days * _DAY_S * 10**6, name) for days in (-1, 1))
    moments = early
    if (changing := (early != late).arg_true()).len():
        early, late, shown = early[changing], late[changing], shown[changing]
        early_fits, late_fits = (each + _offsets_us(each, name) == shown for each in (early, late))
        moments = moments.scatter(changing, early.zip_with(early_fits, late).set(early_fits == late_fits, None))
    return moments.cast(pl.Datetime("us", "UTC"))


def _offsets_us(moments: "pl.Series", name: str) -> "pl.Series":
    import polars as pl

    days = (moments // (_DAY_S * 10**6)).unique().drop_nulls().sort()
    changes = [change for day in days for change in _changes(name, day)] or [(0, 0)]
    starts, offsets = (pl.Series(values, dtype=pl.Int64) * 10**6 for values in zip(*changes, strict=True))
    return offsets.gather(starts.search_sorted(moments, side="right").clip(lower_bound=1) - 1)


@lru_cache(100_000)
def _changes(name: str, day: int) -> list[tuple[int, int]]:
    """The offsets of one UTC day, each with the second at which it starts. No zone changes twice in a day."""

    def offset(second: int) -> int:
        within = min(max(second, _DAYS.start * _DAY_S), _DAYS.stop * _DAY_S)
        local = (_EPOCH + timedelta(seconds=within)).astimezone(zone(name))
        return int((local.utcoffset() or timedelta()).total_seconds())

    seconds = range(day * _DAY_S, (day + 1) * _DAY_S)
    first, last = offset(seconds[0]), offset(seconds[-1])
    if first == last:
        return [(seconds[0], first)]
    change = bisect_left(seconds, True, key=lambda second: offset(second) != first)
    return [(seconds[0], first), (seconds[change], last)]
