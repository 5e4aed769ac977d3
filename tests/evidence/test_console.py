"""The console's screens, driven through their widgets. test_console_in_a_browser.py has what only a browser shows."""

import html
import re
from datetime import UTC, datetime

import ipywidgets as w
import polars as pl
import pytest

import lab
from lab import thresholds
from lab.cli import main
from lab.evidence.console import TABS, Console, finding
from lab.notebooks import demonstration

PLAIN = """
name = "plain"
columns = { n = { type = "integer" }, who = { type = "text" } }
totals = { sum = "n", by = ["who"] }
"""
KEYED = 'name = "plain"\nkey = ["who"]\ncolumns = { n = { type = "integer" }, who = { type = "text" } }'


def within(widget):
    return [widget, *(each for child in getattr(widget, "children", ()) for each in within(child))]


def words(widget):
    pieces = [each.value for each in within(widget) if isinstance(each, w.HTML) and "<style>" not in each.value]
    return html.unescape(re.sub(r"(<[^>]*>| )+", " ", " ".join(pieces))).strip()


class Reader:
    """Someone at a console. Each action returns what is then on the page, and fails on an error that is a bug."""

    def __init__(self, store):
        self.console = Console(store)

    def widgets(self, kind):
        return [each for each in within(self.console) if isinstance(each, kind)]

    def sees(self):
        page = words(self.console)
        assert not re.search(r"\w+Error: ", page), page
        return page

    def rows(self):
        tables = [table for table in self.widgets(w.HBox) if "rows" in table._dom_classes]
        return [row for table in tables for row in table.children if "pick" in row._dom_classes]

    def button(self, label):
        return next(button for button in self.widgets(w.Button) if button.description.startswith(label))

    def clicks(self, label):
        self.button(label).click()
        return self.sees()

    def opens(self, text):
        next(row for row in self.rows() if text in words(row)).children[0].click()
        return self.sees()

    def follows(self, text):
        next(row for row in self.widgets(w.HBox) if "pick" in row._dom_classes and text in words(row)).children[
            0
        ].click()
        return self.sees()

    def types(self, **boxes):
        for name, value in boxes.items():
            next(box for box in self.widgets(w.Text) if box.placeholder.split()[0] == name).value = value
        return self.sees()

    def chooses(self, label):
        menu, value = next((m, v) for m in self.widgets(w.Dropdown) for name, v in m.options if name.startswith(label))
        menu.value = value
        return self.sees()


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(name, *rows, contract=PLAIN, into=store, **options):
        (tmp_path / name).write_text("\n".join(["n,who", *rows, ""]))
        return into.ingest(lab.Contract.parse(contract), tmp_path / name, **options).batch

    return deliver


@pytest.fixture
def held(deliver):
    deliver("a.csv", "1,a", "2,a")
    return deliver("c.csv", "2,a", "3,a")


def test_the_first_screen_has_what_waits_and_what_is_late_in_any_feed(store, deliver):
    deliver("fine.csv", "1,a", contract=PLAIN.replace("plain", "calm"))
    assert "Nothing waits" in Reader(store).sees()
    deliver("bad.csv", "x,a", contract=PLAIN.replace("plain", "spoiled"))
    past = lab.Store(store.location, clock=lambda: datetime(2020, 1, 1, 12, tzinfo=UTC))
    daily = PLAIN.replace("plain", "tardy") + 'timezone = "Europe/Berlin"\ncalendar = { every = "day", due = 09:00:00 }'
    deliver("old.csv", "1,a", contract=daily, into=past)
    reader = Reader(store)
    assert [words(row).split()[0] for row in reader.rows()] == ["spoiled", "tardy"]
    assert re.search(r"tardy late \S+ \S+ 09:00:00 CES?T", reader.sees())
    assert "bad.csv is rejected" in reader.opens("bad.csv")
    reader.clicks("Back")
    assert "Arrivals of tardy" in reader.opens("tardy")


def test_a_decision_needs_an_actor_a_reason_and_any_choice_of_overlap(store, held):
    reader = Reader(store)
    reader.opens("c.csv")
    assert "c.csv is held" in reader.clicks("Release") and store.decisions(held).height == 1
    reader.types(actor="ops", reason="sent twice")
    assert "c.csv is now applied" in reader.clicks("Release, counting equal records once")
    assert store.totals("plain")["total"].to_list() == [6]
    assert store.decisions(held).select("status", "actor", "reason").row(-1) == ("applied", "ops", "sent twice")
    assert "Nothing waits" in reader.clicks("Back")


@pytest.mark.parametrize(("action", "status"), [("Retry", "held"), ("Discard", "discarded")])
def test_a_double_click_is_one_decision_with_one_message(store, held, action, status):
    reader = Reader(store)
    reader.opens("c.csv")
    reader.types(actor="ops", reason="asked")
    button = reader.button(action)
    button.click(), button.click()
    assert f"c.csv is now {status}" in reader.sees()
    assert store.decisions(held)["reason"].to_list() == [None, "asked"]


@pytest.mark.parametrize("action", ["Release", "Retry", "Discard"])
def test_a_batch_that_someone_else_has_just_decided_is_refused_with_their_decision(store, held, action):
    reader = Reader(store)
    reader.opens("c.csv")
    reader.types(actor="ops", reason="mine")
    lab.Store(store.location).discard(held, actor="Ada", reason="a test file")
    page = reader.clicks(action)
    assert "already discarded by Ada: a test file" in page and "c.csv is discarded" in page
    assert store.decisions(held)["reason"].to_list() == [None, "a test file"]


def test_a_held_correction_is_shown_against_the_batch_that_it_would_supersede(store, deliver):
    first = deliver("a.csv", "100,a", "7,b")
    correction = deliver("b.csv", "110,a", contract=PLAIN + "policy = { records = [2, 9] }", supersedes=first)
    reader = Reader(store)
    page = reader.opens("b.csv")
    assert "It would supersede a.csv" in page and re.search("Totals that would change: 2 .* a 110 100 b 7 ", page)
    assert "n=110" in reader.follows("records that differ")
    assert "b.csv (batch" in reader.clicks("Totals") and "held and unresolved" in reader.opens("100")
    store.release(correction, actor="ops", reason="checked")
    reader.clicks("Batches")
    assert "It is superseded by b.csv" in reader.opens("a.csv")


def test_a_record_found_by_one_problem_is_shown_with_all_of_them(store, deliver):
    deliver("bad.csv", *["x,a"] * 11, "y,")
    reader = Reader(store)
    assert "1 to 10 of 12" in reader.clicks("Rejected")
    assert "11 to 12 of 12" in reader.clicks("Next")
    assert "Failed records: 1 " in reader.chooses("who")
    page = reader.opens("12")
    assert "Line 13 of bad.csv" in page and "n is not" in page and "who is" in page and "As supplied y," in page
    assert re.search("What became of record 12 of bad.csv.* invalid", reader.follows("What became"))


def test_a_bad_cell_at_the_end_of_a_long_line_is_shown(store, deliver):
    contract = 'name = "wide"\ncolumns = { n = { type = "text" }, who = { type = "integer" } }'
    deliver("long.csv", "x" * 2500 + ",nobody", contract=contract)
    reader = Reader(store)
    reader.opens("long.csv")
    assert "x" * 2500 + ",nobody" in reader.opens("nobody")


@pytest.mark.parametrize("contract", [PLAIN, KEYED], ids=["totals", "records"])
def test_an_exact_match_comes_first_and_then_those_that_contain_the_text(store, deliver, contract):
    deliver("a.csv", *(f"1,{n}" for n in range(200, 0, -1)), contract=contract)
    reader = Reader(store)
    reader.clicks("Totals")
    reader.types(who="7")
    found = [re.search(r'"who">(\d+)', row.children[1].value)[1] for row in reader.rows()]
    assert found[0] == "7" and len(set(found)) == 10 and all("7" in who for who in found)


def test_a_name_with_unusual_spaces_is_shown_as_written_and_found_by_plain_ones(store, deliver):
    deliver("a.csv", "1,山田\u3000太郎", "2,Ann\xa0Lee", "3,ab\u202ecd", contract=KEYED)
    reader = Reader(store)
    assert all(name in reader.clicks("Totals") for name in ("山田\u3000太郎", "Ann\xa0Lee", "ab\\u202ecd"))
    reader.clicks("Trace")
    assert "山田\u3000太郎" in reader.types(who="山田 太郎") and "Ann\xa0Lee" in reader.types(who="ann lee")
    assert "What became of who=Ann\xa0Lee" in reader.types(who="Ann\xa0Lee")
    reader.chooses("a.csv")
    assert "What became of line 2 of a.csv" in reader.types(who="", line="2")


def test_a_time_is_shown_in_the_feeds_zone_and_found_as_it_is_shown(store, deliver):
    contract = KEYED.replace('"text"', '"timestamp"') + '\ntimezone = "Europe/Berlin"'
    deliver("a.csv", "1,2026-07-01T10:00:00Z", "2,2026-01-01T23:30:00Z", contract=contract)
    reader = Reader(store)
    assert "2026-07-01 12:00:00 CEST" in reader.clicks("Totals")
    assert "Records: 1 " in reader.types(who="2026-01-02 00:30:00 CET")


def test_a_row_of_nothing_but_missing_values_can_be_opened(store, deliver):
    deliver("a.csv", "1,a")
    store.calculate("blank", sql="SELECT nullif(n, 1) AS n FROM plain")
    reader = Reader(store)
    reader.clicks("Calculations")
    reader.opens("blank@1")
    assert "n=(missing) in blank@1" in reader.opens("")


def test_pages_of_matching_records_meet_exactly_across_batches_and_segments(store, deliver, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 64)
    for start in (1, 41):
        deliver(f"{start}.csv", *(f"{n},{('a', 'b', 'bb')[n % 3]}" for n in range(start, start + 40)))
    view = store.view("plain")
    assert len(list(view.outputs(view.parts[0]))) > 1
    ranks = finding.ranks(view.no_rows().schema, {"who": "b"}, UTC)
    pages = [view.page({}, offset, 7, ranks)["n"] for offset in range(0, 63, 7)]
    assert pl.concat(pages).to_list() == [*range(1, 81, 3), *range(2, 81, 3)]


def test_refresh_and_other_tabs_keep_the_chosen_version(store, deliver):
    deliver("a.csv", "1,a", "2,b")
    store.replay(lab.Contract.parse(PLAIN.replace(', by = ["who"]', "")), "v2")
    reader = Reader(store)
    assert "Totals: 1 " in reader.clicks("Totals")
    reader.chooses("v1")
    assert "Totals: 2 " in reader.clicks("Refresh")
    reader.clicks("Batches")
    assert "Totals: 2 " in reader.clicks("Totals")


def test_a_trace_lists_exports_and_calculations_before_their_many_rows(store, deliver):
    deliver("a.csv", *(f"{n},EUR" for n in range(40)))
    rates = deliver("rates.csv", "2,EUR", contract=KEYED.replace("plain", "rates"))
    steps = 'def calculate(plain, rates):\n    return plain.join("priced", rates, "who")'
    store.export(store.calculate("value", python=steps).id)
    store.withdraw(rates, actor="ops", reason="wrong")
    reader = Reader(store)
    reader.clicks("Trace")
    reader.chooses("rates")
    assert "Rows and totals that it is in: 1 to 10 of 40" in reader.types(who="EUR")
    assert [words(row).split()[:2] for row in reader.rows()] == [["export", "value.1"], ["calculation", "value@1"]]
    assert re.search("Export value.1 is held.*rates.csv", reader.opens("value.1"))
    reader.clicks("Back")
    assert "withdrawn" in reader.opens("value@1")
    reader.types(n="7")
    assert "Records behind it: 2" in reader.opens("7")
    assert "As supplied 7,EUR" in reader.opens("a.csv")


def test_a_row_of_a_query_leads_through_another_calculation_to_its_own_lines(store, deliver):
    deliver("a.csv", "1,a", "2,b", "4,b")
    store.calculate("sums", sql="SELECT who, sum(n) AS n, list(_line ORDER BY _line) AS _lines FROM plain GROUP BY who")
    store.calculate("thirds", sql="SELECT n / 3 AS third, _lines, INTERVAL 1 DAY AS wait FROM sums ORDER BY n")
    reader = Reader(store)
    reader.clicks("Calculations")
    assert re.search("_lines.*SELECT n / 3", reader.opens("thirds@1"), re.DOTALL)
    assert "Records behind it: 1 " in reader.opens("0.333")
    assert "As supplied 1,a" in reader.opens("a.csv")
    reader.follows("What became")
    assert {"sums@1", "thirds@1"} <= {words(row).split()[1] for row in reader.rows()}


def test_every_tab_opens_an_empty_unprocessed_or_purged_store(store, deliver):
    reader = Reader(store)
    assert "has had no delivery yet" in reader.sees()

    def tour():
        reader.clicks("Refresh")
        return "".join(map(reader.clicks, TABS))

    tour()
    store.submit(lab.Contract.parse(PLAIN), pl.DataFrame({"n": [5], "who": ["a"]}))
    assert "Nothing has been applied" in tour()
    store.purge("plain", batches=[deliver("a.csv", "1,a")], actor="ops", reason="asked")
    assert "1 record of plain was purged" in tour()


def test_every_row_on_each_tab_of_the_demonstration_opens(tmp_path):
    reader = Reader(demonstration.build(tmp_path))
    for tab in TABS:
        reader.clicks(tab)
        for row in reader.rows():
            row.children[0].click()
            assert reader.sees() != reader.clicks("Back")


def test_a_store_that_is_not_there_is_refused_and_not_made(tmp_path, capsys):
    assert main(["review", "--store", str(tmp_path / "typo")]) == 2
    assert "there is no store" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_an_export_is_paged_from_its_own_file_and_opens_when_empty_or_purged(store, deliver, format):
    batch = deliver("a.csv", *(f"{n},<i>{n}" for n in range(12)))
    store.export("plain", format=format), store.export("plain", {"who": "nobody"}, format=format)
    reader = Reader(store)
    assert "Rows: none" in reader.opens("plain.2")
    reader.types(actor="ops", reason="nothing to send")
    assert "Export plain.2 is now discarded" in reader.clicks("Discard")
    reader.clicks("Calculations")
    reader.opens("plain.1")
    assert re.search("11 to 12 of 12 .* <i>11", reader.clicks("Next"))
    store.purge("plain", batches=[batch], actor="ops", reason="asked")
    assert "<i>" not in reader.clicks("Refresh")


def test_an_opened_total_whose_records_have_gone_says_so(store, deliver):
    deliver("a.csv", "1,a")
    batch = deliver("b.csv", *(f"{n},b" for n in range(12)))
    reader = Reader(store)
    reader.clicks("Totals")
    reader.opens("66")
    reader.clicks("Next")
    store.withdraw(batch, actor="ops", reason="wrong")
    assert re.search("(?s)No total for who=b.*Records behind it: none", reader.clicks("Refresh"))


def test_batches_that_were_never_read_open_and_can_be_decided(store, tmp_path):
    store.submit(lab.Contract.parse(PLAIN), pl.DataFrame({"n": [5], "who": ["a"]}))
    (tmp_path / "other.csv").write_text("x,y\n1,2\n")
    store.ingest(lab.Contract.parse(PLAIN), tmp_path / "other.csv")
    reader = Reader(store)
    reader.opens("other.csv")
    page = reader.opens("line 1 has")
    assert "Line 1 of other.csv" in page and "cannot be found" not in page
    reader.clicks("Waiting")
    reader.opens("frame.parquet")
    reader.types(actor="ops", reason="no worker")
    assert "is now applied" in reader.clicks("Retry")


def test_refreshing_makes_no_more_widgets(store, held):
    reader = Reader(store)
    before = reader.widgets(w.Widget)
    reader.clicks("Refresh")
    assert reader.widgets(w.Widget) == before
