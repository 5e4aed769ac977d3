"""The columnar paths against the careful ones, on input that nobody chose."""

import csv
import io
from itertools import product
from random import Random
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import thresholds
from lab.feeds.formats import delimited
from lab.feeds.formats.quoting import Misquoted, Unclosed, split_row
from lab.feeds.non_records import NonRecords
from lab.feeds.terms import Column, File, Terms
from lab.feeds.values.cells import ValueReader

TEXTS = "\n".join(f'{name} = {{ type = "text", required = false }}' for name in "abc")
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
separators = st.sampled_from(",;\t|")
block_sizes = st.sampled_from([7, 30, 1 << 20])


def row_by_row(body, separator):
    """Valid rows, the lines of invalid ones, and whether a quote was left open."""
    lines, line, valid, invalid = map(bytes.decode, body.encode().splitlines(keepends=True)), 2, [], []
    for text in lines:
        try:
            cells, count = split_row(text, lines, separator)
        except (Unclosed, Misquoted):
            return valid, invalid, True
        cells = [cell.strip() or None for cell in cells]
        if any(cells) and (len(cells) < 3 or any(cells[3:])):
            invalid.append(line)
        elif any(cells):
            valid.append((line, *cells[:3]))
        line += count
    return valid, invalid, False


@seeded
@given(st.data(), separators, block_sizes)
def test_blocks_are_split_as_their_rows_would_be_one_by_one(read, data, separator, size):
    cell = st.sampled_from(
        ["", "x", " é ", '""', '"q"', f'"{separator}"', '"a\r\nb"', '"""', '5"', ' "s" ', '"q"x', "\0"]
    )
    quoted = st.lists(cell.filter(lambda text: text[:1] == text[-1:] == '"'), min_size=2, max_size=4)
    row = st.one_of(st.lists(cell, min_size=3, max_size=3), st.lists(cell, max_size=5), quoted).map(separator.join)
    lines = data.draw(st.lists(st.tuples(row, st.sampled_from(["\n", "\n", "\r\n", "\r", ""])), max_size=8))
    body = "".join(text + end for text, end in lines).removeprefix("\n")
    no_footers = patch.object(NonRecords, "_lone_texts", return_value=0)
    with patch.object(thresholds, "BLOCK_BYTES", size), no_footers:
        found = read(separator.join("abc") + "\n" + body, TEXTS)
    valid, invalid, open_quote = row_by_row(body, separator)
    assert ("quote" in found.refusals) == open_quote
    if not open_quote:
        assert (found.records.drop("_record").rows(), found.invalid["_line"].to_list()) == (valid, invalid)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("padding", " \t\v\f\u00a0")
def test_one_padded_cell_is_noticed_wherever_it_lies_in_a_block(read, monkeypatch, separator, padding):
    monkeypatch.setattr(delimited, "WINDOW_BYTES", 5)
    for at in range(3):
        rows = ["abc", *(["x", "y", "z" + padding * (row == at)] for row in range(3))]
        assert read("\n".join(map(separator.join, rows)), TEXTS).texts("c") == ["z"] * 3


@settings(seeded, max_examples=60)
@given(
    st.lists(st.tuples(*[st.text('xy é,;|\t"\r\n', max_size=5)] * 3), max_size=6),
    separators,
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block_sizes,
)
def test_what_the_csv_module_writes_is_read_back(read, rows, separator, quoting, size):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("a", "b", "c"), *rows])
    with patch.object(thresholds, "BLOCK_BYTES", size):
        found = read(text.getvalue(), TEXTS)
    expected = [tuple(cell.strip() or None for cell in row) for row in rows]
    assert found.records.select("a", "b", "c").rows() == [row for row in expected if any(row)]


MOMENTS = ["2026-03-29T01:30:00Z", "2026-10-25T01:30:00", "2026-10-25 00:30:59", "2024-02-29T23:59:09.25-02:30"]
PLAIN = [
    (Column("integer"), ".", ["-12", "9223372036854775807"]),
    (Column("decimal", scale=2), ".", ["-12.50", "9" * 26 + ".1"]),
    (Column("decimal", scale=2), ".", ["3,146.01", "-12,000", "999" + ",999" * 7]),
    (Column("decimal", scale=2), ",", ["3.146,01", "-12.000"]),
    (Column("date"), "dmy", ["31/01/2026"]),
    *((Column("timestamp"), "dmy", [moment]) for moment in ("25/10/2026 00:30:59", "9 Mar 2026 23:05")),
    (Column("decimal", scale=3), ",", ["1,234", "-0,5"]),
    (Column("float"), ",", ["1,5e3", "-12,25"]),
    (Column("date"), "dmy", ["2024-02-29"]),
    *((Column("timestamp"), "dmy", [moment]) for moment in MOMENTS),
]


def reader_of(column, style):
    file = File(date_order=style) if style == "dmy" else File(decimal=style)
    return ValueReader(column, Terms(name="feed", columns={}, timezone="Europe/London", file=file), ",", tuple)


def misspelled(random, text):
    characters = list(text)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(characters))
        characters[at] = random.choice([*"0123456789+-.,:eETZ é", "", "0" + characters[at]])
    return "".join(characters).strip() or "0"


@settings(seeded, max_examples=3)
@given(st.randoms(use_true_random=True))
def test_a_cell_that_the_quick_path_takes_has_the_same_value_on_the_careful_one(random):
    for column, style, plain in PLAIN:
        texts = [*plain, *(misspelled(random, random.choice(plain)) for _ in range(3000))]
        cells, reader = pl.Series("v", texts), reader_of(column, style)
        both = cells.to_frame().with_columns(quick=reader.quick(cells), careful=reader.careful(cells)["value"])
        taken = both.drop_nulls("quick")
        assert taken.height > 20
        assert taken.filter(pl.col("quick").ne_missing(pl.col("careful"))).rows() == []


@pytest.mark.parametrize("plain", MOMENTS)
def test_a_large_block_reads_each_timestamp_as_a_small_one_does(plain, monkeypatch):
    monkeypatch.setattr(thresholds, "LARGE_BLOCK_ROWS", 1)
    random, reader = Random(0), reader_of(Column("timestamp"), "dmy")
    clocks = ["", "T01", "T01:30", " 01:30:00", "T01:30:60", "T24:00:00", "T01:30:00.", "T01:30:00.1234567"]
    days, zones = ["2026-03-29", "0000-01-01", "9999-12-31"], ["", "Z", "+01", "-2330", "+01:00", "+24:00"]
    texts = [*map("".join, product(days, clocks, zones)), *(misspelled(random, plain) for _ in range(600))]
    expected, taken = reader.careful(pl.Series("v", texts))["value"], 0
    # One bad cell sends a whole block another way, so each is tried in a block of its own.
    for text, value in zip(texts, expected, strict=True):
        cells = pl.Series("v", [plain, None, text])
        _, missing, found = cells.to_frame().select(reader.quick(cells)).to_series()
        assert missing is None
        assert found in (None, value), text
        taken += found is not None
    assert taken > 10
