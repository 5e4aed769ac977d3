import subprocess
import sys

import pytest

from lab.errors import ContractError
from lab.feeds.contract import Contract

BASE = """name = "feed"
{top}
[columns]
id = {{ type = "text" }}
amount = {{ type = "decimal", scale = 2 }}
ratio = {{ type = "float", required = false }}
{more}
"""
CHANGES = 'mode = "changes"\nkey = ["id"]'


def test_a_contract_survives_encoding_with_its_exact_bounds():
    more = """
    rate = { type = "decimal", scale = 18, min = 0.100000000000000001, max = 5, one_of = [1.5, "2"] }
    day = { type = "date", min = 2020-01-01 }
    at = { type = "timestamp", max = 2026-07-01T12:00:00 }
    [policy]
    records = [1, 5]
    required_keys = { day = [2026-01-02] }
    [calendar]
    due = 16:00:00
    """
    contract = Contract.parse(BASE.format(top='timezone = "Europe/London"', more=more))
    assert Contract.decode(contract.encode()) == contract
    assert contract.columns["rate"].min == "0.100000000000000001"
    assert contract.columns["at"].max == "2026-07-01T11:00:00+00:00"


def test_spelling_out_a_default_does_not_change_the_encoding():
    plain = Contract.parse(BASE.format(top="", more=""))
    spelled = Contract.parse(BASE.format(top='mode = "events"  # note', more='[file]\nencoding = "utf-8"\n[policy]'))
    assert plain.encode() == spelled.encode()
    assert plain.encode() == (  # as release 0.2.0 wrote it
        b'{"name":"feed","columns":{"id":{"type":"text"},"amount":{"type":"decimal","scale":2},'
        b'"ratio":{"type":"float","required":false}},"edition":2}'
    )


def test_a_transformation_file_is_inlined_and_may_make_the_summed_column(tmp_path):
    (tmp_path / "t.py").write_text("def transform(records):\n    return records\n")
    (tmp_path / "feed.toml").write_text(BASE.format(top="", more='[transform]\nfile = "t.py"\n[totals]\nsum = "net"'))
    transform = Contract.load(tmp_path / "feed.toml").transform
    assert (transform.file, transform.source) == (None, "def transform(records):\n    return records\n")


@pytest.mark.parametrize(
    ("top", "more", "says"),
    [
        ("", "[policy]\nmax_invalids = 1", "policy.max_invalids; did you mean max_invalid"),
        ("", 'x = { type = "text", requierd = false }', "columns.x.requierd; did you mean required"),
        ("", 'x = { type = "string" }', "columns.x.type cannot be 'string'"),
        ("", 'x = { type = "text", required = "no" }', "columns.x.required: expected `bool`"),
        ("", 'x = "text"', "columns.x: expected `table`"),
        ("", 'x = { type = "decimal" }', "needs a scale"),
        ("", 'x = { type = "decimal", scale = 1, min = 0.15 }', "0.15 is not a value"),
        ("", 'x = { type = "integer", min = 2, max = 1 }', "min is above max"),
        ("", 'x = { type = "text", one_of = [1] }', "1 is not a value"),
        ("", 'x = { type = "text", pattern = "(?=a)" }', "pattern is not a usable regular expression: look-around"),
        ("", 'x = { type = "text", header = "ID" }', "both have the header"),
        ("", '_x = { type = "text" }', "reserved"),
        ('key = ["idd"]', "", "did you mean id"),
        ('key = ["ratio"]', "", "float column ratio"),
        ('timezone = "Mars/Olympus"', "", "timezone"),
        ("", '[file]\nencoding = "base64"', "file.encoding"),
        ("", '[file]\ntrailer = { total = "id" }', "text column id"),
        ("", '[file]\nunpivot = { names = "id", values = "rate" }', "rate, which is not a column"),
        ("", '[totals]\nsum = "ratio"', "float column ratio"),
        ("", 'total = { type = "text" }\n[totals]\nsum = "amount"\nby = ["total"]', "of their own"),
        ("", '[policy]\nmax_invalid = "200%"', "max_invalid"),
        ("", '[policy]\non_failure = "keep"', "replace"),
        ("", "[rules]\nr = 'pl.col(\"amont\") > 0'", "rules.r .*amont"),
        ("", "[rules]\nr = 'pl.col(\"amount\") + 1'", "true and false"),
        ("", '[transform]\nsource = "def transform(:"', "not valid Python"),
        ("", '[transform]\nfile = "absent.py"', "absent.py"),
        ('mode = "changes"', "", "needs a key"),
        ("", '[changes]\norder = "amount"', 'needs mode = "changes"'),
        (CHANGES, '[changes]\norder = "id"', "text column id"),
        (CHANGES, 'n = { type = "integer", required = false }\n[changes]\norder = "n"', "n, which is not required"),
        (CHANGES, '[changes]\ndelete = { column = "id", values = ["D"] }', "in the key"),
        (CHANGES, '[changes]\ndelete = { column = "amount", values = ["D"] }', "D is not a value"),
        (CHANGES, '[changes]\ndelete = { column = "amount", values = [] }', "changes.delete.values: .* length >= 1"),
        ("", "[file]\nheader_rows = 11", "file.header_rows: expected `int` <= 10"),
        ("", 'x = { type = "text", header = 0 }', "columns.x.header: expected `int` >= 1"),
        ('mode = "window"', "", r"needs \[window\]"),
        ("", '[window]\ncolumn = "id"', 'needs mode = "window"'),
        ('mode = "window"', '[window]\ncolumn = "amount"', "expected date or timestamp"),
        ("key = [", "", "not valid TOML"),
    ],
)
def test_a_wrong_contract_is_refused_by_name(top, more, says):
    with pytest.raises(ContractError, match=says):
        Contract.parse(BASE.format(top=top, more=more))


@pytest.mark.parametrize("name", ["../feed", "Information_Schema", "pg_catalog"])
def test_a_feed_name_cannot_be_a_path_or_one_of_duckdbs_schemas(name):
    with pytest.raises(ContractError, match=f"name '{name}'"):
        Contract.parse(BASE.format(top="", more="").replace('"feed"', f'"{name}"'))


def test_a_plain_contract_loads_without_polars():
    code = "import sys; from lab.feeds.contract import Contract; Contract.parse(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, BASE.format(top="", more="")], text=True).split()
    assert "lab.feeds.contract" in loaded
    assert "polars" not in loaded
