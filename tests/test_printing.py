"""polars spells most cells that a command prints. These tests hold it to plain Python."""

import json
import math
import random
import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from lab.cli import lines, main
from lab.wording import plain, printable

LETTERS = 'ab ,"\\/{}\n\t\x00\x1b\x7f\x9b\xa0é漢\u202e\u2028😀'
FLOATS = [0.0, -0.0, 1e-4, 9.9e-5, 1e15, 1e16, 0.1, math.inf, math.nan]


def text(rng):
    return "".join(rng.choices(LETTERS, k=rng.randrange(4)))


def moment(rng):
    return datetime(1, 1, 2) + timedelta(rng.randrange(3_650_000), rng.randrange(86_400), rng.choice([0, 1000, 7]))


KINDS = [
    (pl.String, text),
    (pl.Int64, lambda rng: rng.randrange(-(2**63), 2**63)),
    (pl.Decimal(38, 12), lambda rng: Decimal(rng.randrange(-999, 999)).scaleb(-rng.randrange(13))),
    (pl.Decimal(38, 0), lambda rng: Decimal(rng.randrange(10**37))),
    (pl.Float64, lambda rng: rng.choice([*FLOATS, struct.unpack("d", rng.randbytes(8))[0]])),
    (pl.Float64, lambda rng: rng.uniform(-1, 1) * 10 ** rng.randrange(-6, 18)),
    (pl.Float32, lambda rng: rng.random()),
    (pl.Boolean, lambda rng: rng.random() < 0.5),
    (pl.Date, lambda rng: moment(rng).date()),
    (pl.Datetime("us"), moment),
    (pl.Datetime("us", "UTC"), lambda rng: moment(rng).replace(tzinfo=UTC)),
    (pl.Datetime("ns", "Asia/Kolkata"), lambda rng: datetime(2026, 1, 1, 0, 0, 0, rng.randrange(2), UTC)),
    (pl.Time, lambda rng: time(rng.randrange(24))),
    (pl.Binary, lambda rng: rng.choice([rng.randbytes(2), text(rng).encode()])),
    (pl.List(pl.Date), lambda rng: [date(2026, 1, 1)] * rng.randrange(3)),
    (pl.Struct({"a": pl.String, "*": pl.Int8}), lambda rng: {"a": rng.choice([None, text(rng)]), "*": 1}),
    (pl.Null, lambda rng: None),
]


@pytest.fixture
def rows():
    rng, names = random.Random(1), ["*", "^a$", 'q"é\x1b', *map(str, range(len(KINDS)))]
    return pl.DataFrame(
        pl.Series(name, [None if rng.random() < 0.1 else make(rng) for _ in range(400)], dtype)
        for name, (dtype, make) in zip(names, KINDS, strict=False)
    )


def test_json_is_what_python_would_write(rows):
    assert lines.as_json(rows).to_list() == [json.dumps(row, default=plain) for row in rows.to_dicts()]


def test_a_table_is_what_python_would_write(rows):
    cells = [["" if cell is None else printable(plain(cell)) for cell in row] for row in [rows.columns, *rows.rows()]]
    widths = [max(map(len, column)) for column in zip(*cells[:101], strict=True)]
    pads = [str.rjust if dtype.is_numeric() else str.ljust for dtype in rows.dtypes]
    expected = ["  ".join(map(lambda pad, *cell: pad(*cell), pads, line, widths)).rstrip() for line in cells]
    assert pl.concat(lines.as_table(rows.iter_slices(100))).to_list() == expected


@pytest.mark.parametrize("words", ["records pay", "explain pay --raw", "trace pay.csv", "diff pay --commits 3 6"])
def test_json_does_not_depend_on_the_size_of_a_piece(words, store, tmp_path, capsys, monkeypatch):
    (tmp_path / "pay.toml").write_text('name = "pay"\ncolumns = { n = { type = "integer" } }\ntotals = { sum = "n" }')
    for name, numbers in (("first.csv", range(3)), ("pay.csv", range(3, 12))):
        (tmp_path / name).write_text("\n".join(["n", *map(str, numbers)]))
        store.ingest(tmp_path / "pay.toml", tmp_path / name)
    printed = []
    for cells in (1000, 2):
        monkeypatch.setattr(lines, "CELLS_AT_ONCE", cells)
        assert main([*words.split(), "--json", "--store", str(store.location)]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] == "".join(json.dumps(json.loads(line)) + "\n" for line in printed[0].splitlines())
