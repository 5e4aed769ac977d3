"""A seeded corpus of account adjustments.

Every choice is a fixed integer function of the seed and a counter. No library's random stream and no float is involved,
so the same parameters give the same bytes on any machine.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lab.errors import LabError

Ids = Literal["integer", "random", "uuid", "none"]
Numbers = NDArray[Any]  # uint64, which numpy's annotations lose track of in arithmetic

SCHEMA_VERSION = 1
HEADER = b"event_id,account,amount,unit,effective_at\n"
CHUNK_RECORDS = 250_000
FIRST_DAY = datetime(2026, 1, 1)
YEAR_SECONDS = 365 * 86_400
AMOUNTS = range(-40_000, 60_000)
_HEX = pl.Series([f"{number:04x}" for number in range(2**16)])
CLEAN, DUPLICATE, CONFLICT, INVALID = range(4)

KEYED = """\
key = ["event_id"]

[columns]
event_id = { type = "KEY_TYPE" }
account = { type = "text" }
amount = { type = "integer" }
unit = { type = "text", one_of = ["cent"] }
effective_at = { type = "timestamp" }
"""
EXPORTED = """
[file]
date_order = "dmy"

[columns]
event_id = { type = "text" }
account = { type = "text" }
amount = { type = "decimal", scale = 2 }
unit = { type = "text" }
effective_at = { type = "date" }
"""


def contract(ids: Ids = "integer", *, name: str = "adjustments", max_invalid: int | str = 0) -> str:
    """The TOML of the contract that a corpus with such ids meets."""
    keyed = KEYED.replace("KEY_TYPE", "text" if ids == "uuid" else "integer")
    return f"""\
name = {json.dumps(name)}
{EXPORTED if ids == "none" else keyed}
[totals]
by = ["account"]
period = {{ column = "effective_at", every = "month" }}
sum = "amount"

[policy]
max_invalid = {json.dumps(max_invalid)}
"""


@dataclass(frozen=True)
class CorpusFile:
    """One written file. The last three counts are rows planted, whatever a pipeline makes of them."""

    name: str
    sha256: str
    bytes: int
    records: int
    duplicates: int
    conflicts: int
    invalid: int


@dataclass(frozen=True)
class Manifest:
    folder: Path
    corpus: "Corpus"
    files: list[CorpusFile]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file.name for file in self.files]

    def as_dict(self) -> dict[str, Any]:
        """What manifest.json holds. It names no folder, so it is the same everywhere."""
        files = [asdict(file) for file in self.files]
        return {"schema_version": SCHEMA_VERSION, "parameters": asdict(self.corpus), "files": files}


@dataclass(frozen=True)
class Corpus:
    """`records` rows, cut evenly into `files`, about the events numbered from `first_id`.

    ids: the event's number itself, a scattered 62-bit integer, or a UUID. With "none" the feed has no key, and its
    files are as an accounts program exports them: every cell quoted, CRLF, 31/01/2026, 3,146.01, and names with commas.
    order: by number, which is also by time, or shuffled across all the files.
    skew: 0 uses the accounts evenly; with k, the first share x of accounts gets the share x ** (1 / (k + 1)) of events.
    per_year: events in 365 days; by default the last one falls at the end of 2026.
    duplicates, conflicts, invalid: the chance that a row instead repeats an earlier clean row, repeats it with another
    amount, or is broken in one cell.
    """

    records: int
    files: int = 1
    seed: int = 0
    accounts: int = 10_000
    skew: int = 0
    ids: Ids = "integer"
    order: Literal["rising", "shuffled"] = "rising"
    first_id: int = 1
    per_year: int | None = None
    duplicates: float = 0.0
    conflicts: float = 0.0
    invalid: float = 0.0

    def __post_init__(self) -> None:
        limits = {"records": (0, 10**10), "files": (1, 99_999), "seed": (0, 2**64 - 1), "accounts": (1, 10**6)}
        limits |= {"skew": (0, 16), "first_id": (1, 10**10), "_per_year": (1, 10**11)}
        for name, (low, high) in limits.items():
            if not isinstance(value := getattr(self, name), int) or not low <= value <= high:
                raise LabError(f"{name.lstrip('_')} must be a whole number from {low:,} to {high:,}, not {value!r}.")
        for name, known in {"ids": get_args(Ids), "order": ("rising", "shuffled")}.items():
            if getattr(self, name) not in known:
                raise LabError(f"{name} must be one of {', '.join(known)}, not {getattr(self, name)!r}.")
        rates = (self.duplicates, self.conflicts, self.invalid)
        if not (min(rates) >= 0 and sum(rates) <= 0.9):
            raise LabError("duplicates, conflicts and invalid are shares of the rows, and may add up to 0.9 at most.")
        if self.ids == "none" and any(rates):
            raise LabError('With ids "none" there is no key, so no duplicates, conflicts or invalid rows are planted.')
        if self.first_id + self.records > 7_000 * self._per_year:
            raise LabError("These events would span more than 7,000 years. Raise per_year.")

    @property
    def _per_year(self) -> int:
        return max(1, self.first_id - 1 + self.records) if self.per_year is None else self.per_year

    def part(self, first_id: int, records: int, files: int = 1) -> "Corpus":
        """Other events of the same history: numbers that this corpus has are true repeats, and higher ones are new."""
        return replace(self, first_id=first_id, records=records, files=files, per_year=self._per_year)

    def contract(self, *, name: str = "adjustments", max_invalid: int | str = 0) -> str:
        return contract(self.ids, name=name, max_invalid=max_invalid)

    def write(self, folder: str | Path) -> Manifest:
        """Write the CSV files and manifest.json into a folder that this corpus has to itself."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        files = [self._write_file(folder, index) for index in range(self.files)]
        manifest = Manifest(folder, self, files)
        (folder / "manifest.json").write_bytes(json.dumps(manifest.as_dict(), indent=2).encode() + b"\n")
        return manifest

    def _write_file(self, folder: Path, index: int) -> CorpusFile:
        start, stop = (self.records * edge // self.files for edge in (index, index + 1))
        path = folder / f"adjustments-{index + 1:05}.csv"
        planted = np.zeros(4, np.int64)
        style: dict[str, Any] = {"quote_style": "always", "line_terminator": "\r\n"} if self.ids == "none" else {}
        with path.open("w+b") as out:
            for low in range(start, stop, CHUNK_RECORDS) or [start]:
                rows = np.arange(low, min(low + CHUNK_RECORDS, stop), dtype=np.uint64)
                kinds = self._kinds(rows)
                self._cells(rows, kinds).write_csv(out, include_header=low == start, **style)
                planted += np.bincount(kinds, minlength=4)
            out.seek(0)
            digest = hashlib.file_digest(out, "sha256").hexdigest()
        return CorpusFile(path.name, digest, path.stat().st_size, stop - start, *planted[1:].tolist())

    def _draw(self, purpose: str, counters: Numbers) -> Numbers:
        """SplitMix64 at these counters. It is one-to-one, so distinct counters give distinct draws."""
        x = counters * np.uint64(0x9E3779B97F4A7C15) + self._salt(purpose)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ (x >> 31))

    def _salt(self, purpose: str) -> np.uint64:
        return np.uint64(int.from_bytes(hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:8]))

    def _scramble(self, x: Numbers, bits: int) -> Numbers:
        """A one-to-one map of the numbers below 2 ** bits onto themselves."""
        for turn in range(3):
            x = (x * (self._salt(f"times {turn}") | 1) + self._salt(f"plus {turn}")) & np.uint64(2**bits - 1)
            x ^= x >> (bits // 2 + 1)
        return x

    def _kinds(self, rows: Numbers) -> NDArray[np.intp]:
        """What is planted in each row. The first is clean, so that every repeat has something to repeat."""
        kinds = np.full(len(rows), CLEAN, np.intp)
        if self.duplicates or self.conflicts or self.invalid:
            edges = np.cumsum([int(rate * 2**32) for rate in (self.duplicates, self.conflicts, self.invalid)])
            band = np.searchsorted(edges, (self._draw("kind", rows) >> 32).astype(np.int64), side="right")
            kinds = np.where(rows == 0, CLEAN, np.array([DUPLICATE, CONFLICT, INVALID, CLEAN])[band])
        return kinds

    def _events(self, rows: Numbers, kinds: NDArray[np.intp]) -> Numbers:
        """The number of the event that each row is about."""
        places = rows.copy()
        seeking = np.flatnonzero((kinds == DUPLICATE) | (kinds == CONFLICT))
        while len(seeking):
            places[seeking] = self._draw("earlier", places[seeking]) % places[seeking]
            seeking = seeking[self._kinds(places[seeking]) != CLEAN]
        if self.order == "shuffled":
            # Cycle walking: scrambling until the result is in range is a permutation that needs no table.
            bits = (self.records - 1).bit_length()
            seeking = np.arange(len(places))
            while len(seeking):
                places[seeking] = self._scramble(places[seeking], bits)
                seeking = seeking[places[seeking] >= self.records]
        return places + np.uint64(self.first_id)

    def _ids(self, events: Numbers) -> pl.Series:
        if self.ids != "uuid":
            return pl.Series(self._scramble(events, 62) + np.uint64(1) if self.ids == "random" else events)
        # All 64 bits of the first draw are kept, around the version and variant marks, so no two are equal.
        first, rest = self._draw("uuid", events), self._draw("uuid rest", events)
        fours = [first >> 48, first >> 32, first >> 16, rest & 0x0FFF | 0x4000, rest >> 16 & 0x3FFF | 0x8000]
        fours += [first, rest >> 32, rest >> 48]
        return pl.select(pl.format("{}{}-{}-{}-{}-{}{}{}", *(_HEX.gather(four & 0xFFFF) for four in fours))).to_series()

    def _cells(self, rows: Numbers, kinds: NDArray[np.intp]) -> pl.DataFrame:
        events = self._events(rows, kinds)
        share = fraction = self._draw("account", events) >> 32
        for _ in range(self.skew):
            share = share * fraction >> 32
        account = pl.lit(pl.Series((share * np.uint64(self.accounts) >> 32) + 1))
        change = (kinds == CONFLICT) * (1 + rows % 999)
        amount = (
            pl.lit(pl.Series(((self._draw("amount", events) >> 32) + change) % len(AMOUNTS))).cast(pl.Int64)
            + AMOUNTS.start
        )
        seconds = pl.Series((events - 1) * np.uint64(YEAR_SECONDS) // np.uint64(self._per_year))
        moment = pl.lit(FIRST_DAY) + pl.duration(seconds=pl.lit(seconds))
        if self.ids == "none":
            supplier, awkward = (
                pl.format("Supplier {} Trading Ltd", account),
                pl.format('Mill, Dale & "Sons {}"', account),
            )
            pounds = (17 * amount).cast(pl.Decimal(12, 2)) / 100
            return pl.select(
                event_id=pl.format("INV{}", self._ids(events)),
                account=pl.when(account % 20 == 0).then(awkward).otherwise(supplier),
                amount=pounds.cast(pl.String).str.replace(r"([0-9])([0-9]{3}\.)", "${1},${2}"),
                unit=pl.lit("GBP"),
                effective_at=moment.dt.to_string("%d/%m/%Y"),
            )
        cells = pl.select(
            event_id=self._ids(events),
            account="A" + account.cast(pl.String).str.zfill(5),
            amount=amount.cast(pl.String),
            unit=pl.lit("cent"),
            effective_at=moment.dt.to_string("%Y-%m-%dT%H:%M:%SZ"),
        )
        no_day = "2026-02-30" + pl.col("effective_at").str.slice(10)
        defects = [
            ("account", None),
            ("amount", pl.lit("n/a")),
            ("amount", pl.lit("12.5")),
            ("unit", pl.lit("yen")),
            ("effective_at", no_day),
        ]
        chosen = pl.Series(np.where(kinds == INVALID, self._draw("defect", rows) % len(defects), len(defects)))
        for number, (name, text) in enumerate(defects if self.invalid else ()):
            cells = cells.with_columns(pl.when(chosen == number).then(text).otherwise(name).alias(name))
        return cells
