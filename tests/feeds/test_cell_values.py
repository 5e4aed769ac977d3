from decimal import Decimal

import pytest

from lab import thresholds

MONEY = 'type = "decimal", scale = 2'


def column(read, settings, cells, separator=",", **parts):
    """Each cell's value as text, or the rule that it breaks."""
    content = f"n{separator}v\n" + "".join(f'{n}{separator}"{cell}"\n' for n, cell in enumerate(cells))
    found = read(content, f'n = {{ type = "text" }}\nv = {{ {settings} }}', **parts)
    outcomes = dict(zip(found.records["_record"], found.texts("v"), strict=True))
    outcomes |= dict(found.problems.drop_nulls("record").select("record", "rule").iter_rows())
    return {cell: outcomes[n] for n, cell in enumerate(cells, 1)}, found


def test_numbers_are_read_exactly_or_refused(read):
    expected = {
        **dict.fromkeys(
            ["1234.5", "1.2345E+03", "+1,234.50", "1 234.500", "1'234.5", "£1,234.50", "1234.5 £", "001234.50"],
            "1234.50",
        ),
        **dict.fromkeys(["-2", "(2.00)", "2-", "-£2", "£-2", "(£2)", "£(2)", "\u22122", "-\uff12", "-2."], "-2.00"),
        **{".5": "0.50", "1,23,456": "123456.00", "9" * 26 + ".99": "9" * 26 + ".99", "9" * 27: "range"},
        **dict.fromkeys(["1.005", "1e-05", "1.00000000000000000000000000000000000000001"], "scale"),
        **dict.fromkeys(["1.2.34", "12,34", "0,123", "1,234 567", "NaN", "--5", "(-5)", "-5-", "(5", "£5£"], "type"),
        **dict.fromkeys(["1e3", "1.23457E+11", "5%", "5²", "50¢", "-", "£", "5 kg", "1_000"], "type"),
    }
    assert column(read, MONEY, expected)[0] == expected


def test_integers_are_whole_and_fit_64_bits(read):
    expected = {"7": "7", "7.00": "7", "100.0": "100", "(1,000)": "-1000", "1.5": "scale", str(2**63): "range"}
    assert column(read, 'type = "integer"', expected)[0] == expected


def test_floats_take_exponents_and_must_be_finite(read):
    expected = {"1.5e3": "1500.0", "1,000.5": "1000.5", "+1E-2": "0.01", "1e999": "range", "inf": "type"}
    assert column(read, 'type = "float"', expected)[0] == expected


def test_booleans_take_the_usual_words(read):
    expected = {"TRUE": "True", "no": "False", "1": "True", "2": "type"}
    assert column(read, 'type = "boolean"', expected)[0] == expected


def test_dates_read_when_they_have_one_reading(read):
    spellings = ["2026-01-15", "2026/1/15", "20260115", "15 Jan 2026", "15-JAN-26", "January 15th, 2026", "15Jan2026"]
    expected = {
        **dict.fromkeys([*spellings, "Thu, 15 Jan 2026", "2026-01-15 00:00:00", "15.01.26"], "2026-01-15"),
        **{"1 Jan 69": "1969-01-01", "1 Jan 68": "2068-01-01", "9999-12-31": "9999-12-31"},
        **dict.fromkeys(
            ["2026-02-30", "Fri, 15 Jan 2026", "46037", "Jan 2026", "2026-01-15 10:00", "0000-01-01"], "type"
        ),
        "+026-01-15": "type",
    }
    assert column(read, 'type = "date"', expected)[0] == expected


@pytest.mark.parametrize("first", ["2026-07-01T11:00:00Z", "2026-07-01 12:00:00", "2026-07-01T13:00:00.000+02:00"])
def test_timestamps_follow_their_offset_or_the_feeds_zone(read, first):
    same = [first, "2026-07-01T12:00:00", "1 Jul 2026 12:00 pm", "2026-07-01 16:30+0530", "2026-07-01 11:00 UTC"]
    expected = {
        **dict.fromkeys(same, "2026-07-01 11:00:00+00:00"),
        "2026-07-01": "2026-06-30 23:00:00+00:00",
        "2026-01-01 12:00:00.25 AM": "2026-01-01 00:00:00.250000+00:00",
        **dict.fromkeys(["2026-03-29 01:30:00", "2026-10-25 01:30:00"], "timezone"),
        **dict.fromkeys(["2026-07-01T11:00:60Z", "2026-07-01T24:00:00Z", "2026-07-01 13:00 PM"], "type"),
        "2026-07-01T11:00:00.0000001Z": "scale",
        "9999-12-31T23:00:00-05:00": "range",
    }
    assert column(read, 'type = "timestamp"', expected, top='timezone = "Europe/London"')[0] == expected


def test_only_an_empty_cell_or_a_declared_marker_is_missing(read):
    expected = {"": None, " N/A ": None, "NA": "NA", "null": "null"}
    assert column(read, 'type = "text", required = false, null = ["N/A"]', expected)[0] == expected


def test_column_limits_are_enforced_on_values_not_spellings(read):
    expected = {"1.0": "1.00", "0": "min", "10": "max", "2": "one_of"}
    assert column(read, f"{MONEY}, min = 0.5, max = 9, one_of = [0, 1, 10]", expected)[0] == expected
    expected = {"R1": "R1", "R12": "pattern", "xS": "pattern"}
    assert column(read, 'type = "text", pattern = "R[0-9]|S"', expected)[0] == expected


def test_a_column_takes_the_only_reading_that_fits(read):
    expected = {"1.234": "1234.00", "2,5": "2.50", "x": "type"}
    found, result = column(read, MONEY, expected, ";")
    assert (found, result.refusals) == (expected, {})
    expected = {"01/02/2026": "2026-01-02", "01/13/2026": "2026-01-13", "13/13/2026": "type"}
    assert column(read, 'type = "date"', expected)[0] == expected


@pytest.mark.parametrize(
    ("settings", "cells", "setting"),
    [
        (MONEY, ["-3.000", "5"], "decimal"),
        (MONEY, ["1.234"], "decimal"),
        (MONEY, ["1.5", "1,5"], "decimal"),
        ('type = "date"', ["01/02/2026", "2026-01-13"], "date_order"),
        ('type = "timestamp"', ["13/01/2026 10:00", "01/13/2026 10:00"], "date_order"),
    ],
)
def test_an_unsettled_column_rejects_the_file_and_names_the_setting(read, settings, cells, setting):
    _, found = column(read, settings, cells, ";")
    assert found.refusals == {setting: "reject"}
    assert f"set {setting}" in found.check(setting).message
    assert not any(cell in found.check(setting).message for cell in cells)
    assert found.problems["value"][0] in cells


def test_readings_that_agree_need_no_setting(read):
    assert column(read, 'type = "date"', ["02/02/2026"])[0] == {"02/02/2026": "2026-02-02"}


def test_a_later_block_settles_an_earlier_one(read, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 20)
    found, result = column(read, 'type = "date"', ["01/02/2026", "03/02/2026", "02/13/2026"])
    assert result.chunks == 3
    assert list(found.values()) == ["2026-01-02", "2026-03-02", "2026-02-13"]


def test_two_currencies_in_one_column_reject_the_file(read):
    _, found = column(read, MONEY, ["£1", "2", "$3"])
    assert found.refusals == {"currency": "reject"}
    assert "lines 2 and 4" in found.check("currency").message
    assert found.problems.select("record", "line", "value").rows() == [(None, 4, "$3")]


@pytest.mark.parametrize(("settings", "cell"), [('type = "integer"', str(2**62)), (MONEY, "9" * 26 + ".99")])
def test_no_sum_wraps_or_rounds(read, settings, cell):
    _, found = column(read, settings, [cell] * 1000, rest='[totals]\nsum = "v"')
    assert Decimal(found.reader.measurements.total) == Decimal(cell + "e3")
