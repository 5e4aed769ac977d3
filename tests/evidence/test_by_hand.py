"""The installed notebooks in one real kernel, used as people use them: edited, out of order, and more than once."""

import json
import re
import warnings
from pathlib import Path

import polars as pl
import pytest
from jupyter_client.manager import start_new_kernel
from lab.notebooks.overview import overview
from matplotlib import font_manager

import lab
from lab.evidence import catalogue, figures

CONTRACT = """
name = "pay"
key = ["id"]
[columns]
id = { type = "integer" }
payee = { type = "text" }
paid = { type = "date" }
amount = { type = "decimal", scale = 2 }
[totals]
by = ["payee"]
period = { column = "paid", every = "month" }
sum = "amount"
"""
ROWS = "id,payee,paid,amount\n1,Zebedee,2026-01-05,31.20\n2,Zebedee,2026-01-09,88.00\n"


class Session:
    """Sends cells as JupyterLab does, each with its id."""

    def __init__(self, client, name):
        self.client, self.written = client, catalogue.read(catalogue.installed()[name]).cells
        self.cells = {cell.id: cell.source for cell in self.written if cell.cell_type == "code"}

    def send(self, source, id):
        """What the cell showed. An error is shown as ERROR and its traceback."""
        request = self.client.session.msg("execute_request", {"code": source, "silent": False}, metadata={"cellId": id})
        self.client.shell_channel.send(request)
        shown = []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if content.get("execution_state") == "idle":
                return "\n".join(shown)
            shown += [content.get("text") or content.get("data", {}).get("text/plain", "")]
            shown += ["ERROR " + "\n".join(content["traceback"])] if "traceback" in content else []

    def run(self, containing):
        return self.send(*next((source, id) for id, source in self.cells.items() if containing in source))

    def edit(self, old, new):
        (id,) = (id for id, source in self.cells.items() if old in source)
        self.cells[id] = self.cells[id].replace(old, new)

    def run_all(self):
        shown = ""
        for id, source in self.cells.items():
            if "ERROR" in (shown := shown + self.send(source, id)):
                break
        return shown


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAB_EVIDENCE", str(tmp_path / "evidence"))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def draft_of(shown):
    assert "ERROR" not in shown, shown
    return Path(re.search(r"Report: (.+)/index.html", shown)[1])


def files_holding(pack, *words):
    def content(path):
        return pl.read_parquet(path).write_json().encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path.name for path in pack.rglob("*.*") if any(word.encode() in content(path) for word in words)]


def test_a_draft_holds_its_own_run_alone(kernel):
    Path("clients").mkdir()
    Path("clients/pay.toml").write_text(CONTRACT)
    Path("clients/jan.csv").write_text(ROWS)
    session = Session(kernel, "your-feed")
    defaults = dict(session.cells)
    session.edit('contract = ""', 'contract = "clients/pay.toml"')
    session.edit("files = []", 'files = ["clients/jan.csv"]')
    session.edit("records.head(10)", 'records.filter(payee="Zebedee")')
    shown = session.run_all()
    assert "Zebedee" in shown and "ERROR" in session.send("raise ValueError(records['payee'][0])", "scratch")
    private = draft_of(shown)
    assert files_holding(private, "Zebedee", "clients") == []
    assert json.loads((private / "manifest.json").read_text())["runs"][0]["parameters"]["files"] == ["…/jan.csv"]

    session.cells = defaults
    public = draft_of(session.run_all())
    assert files_holding(public, "Zebedee", "clients", "jan.csv", "ValueError") == []


def test_files_with_no_contract_get_a_draft_and_no_totals_are_no_pass(kernel):
    Path("mine").mkdir()
    Path("mine/jan.csv").write_text("payee,town\nZebedee,Ely\nYolanda,Rye\n")
    session = Session(kernel, "your-feed")
    session.edit("files = []", 'files = "mine/jan.csv"')
    shown = session.run_all()
    assert "town" in shown and "European" not in shown and "0 totals" not in shown
    assert "2 events equal the oracle's" in shown and "NOT RUN: Every total" in shown
    assert files_holding(draft_of(shown), "mine/", "Zebedee") == []


def test_a_rejected_file_shows_its_problems_and_no_advice_for_a_store_that_is_gone(kernel):
    Path("pay.toml").write_text(CONTRACT)
    Path("jan.csv").write_text(ROWS)
    Path("feb.csv").write_text("id,payee,paid,amount\n3,Zebedee,2026-02-05,umpteen\n")
    session = Session(kernel, "your-feed")
    session.edit('contract = ""', 'contract = "pay.toml"')
    session.edit("files = []", 'files = ["jan.csv", "feb.csv"]')
    shown = session.run_all()
    assert "umpteen" in shown and "`lab " not in shown.partition("Report:")[0] and "PASS" in shown
    pack = draft_of(shown)
    assert "(1 of 2 files applied)" in (pack / "index.html").read_text()
    assert pl.read_parquet(pack / "your-feed/observations/problems.parquet")["line"][0] == 2
    assert files_holding(pack, "umpteen") == []


def test_the_tour_survives_edits_and_repeats(kernel):
    session = Session(kernel, "tour")
    session.edit("6,ash,500,", "6,ash,five,")
    assert session.run_all().endswith("Refused: The file is rejected. Mend TEXT, and run this cell again.")
    session.edit("6,ash,five,", "6,ash,700,")
    session.edit('account = "ash"', 'account = "oak"')
    assert session.run_all().endswith("Refused: Set `account` and `period` to those of a total in the table above.")
    session.edit('account = "oak"', 'account = "birch"')
    draft_of(session.run_all())

    again = ["why = store.explain", "searched =", "supersedes=", "mended =", "supersedes=", "Oracle(", "run.finish"]
    shown = "".join(map(session.run, again))
    assert "FAIL" not in shown
    assert "No answer" not in (draft_of(shown) / "index.html").read_text()


def test_the_tour_gives_a_result_or_advice_for_other_spellings(kernel):
    session = Session(kernel, "tour")
    session.edit("1,ash,100,", "1,ash,+100,")
    session.edit("2026-01-31T23:59:59Z", "2026-01-31T23:30:00-05:00")  # in February, in UTC
    session.edit("2026-02-01T00:00:00Z", "2026-02-01T00:30:00+01:00")  # and this in January
    session.edit("change = -450", "change = 0.5")
    assert "Refused: Amounts are whole cents." in session.run_all()
    session.edit("change = 0.5", "change = 5.0")
    shown = session.run_all()
    assert "The total of 110 for ash in 2026-01 comes from these lines of original.csv: 2, 4, 8." in shown
    assert shown.count("PASS") == 2 and draft_of(shown)


def your_feed(kernel, **parameters):
    """Run it with these Python expressions as parameters."""
    session = Session(kernel, "your-feed")
    given = "".join(f"\n{name} = {value}" for name, value in parameters.items())
    session.edit("the verdict is unknown", f"the verdict is unknown\nfrom pathlib import Path{given}")
    return session.run_all()


def test_next_months_file_joins_the_feed_and_nothing_else_enters_the_store(kernel, tmp_path):
    header = "Payée,Paid,Amount\n"
    Path("jan.csv").write_text(header + "Zoë,2026-01-05,31.20\nZoë,2026-01-09,88.00\n", "cp1252")
    Path("feb.csv").write_text(header + "Zoë,2026-02-05,1.00\n", "cp1252")
    Path("towns.csv").write_text("town,people\nEly,20000\nRye,4000\n")
    Session(kernel, "tour").send("import os; os.environ['HOME'] = os.getcwd()", "home")
    books, drafting = '"~/books"', {"encoding": '"cp1252"', "amount": '"Amount"'}

    assert "ERROR" in your_feed(kernel, store=books) and not Path("books").exists()
    assert "Yes: " in your_feed(kernel, files='Path("~/jan.csv")', store=books, **drafting)
    assert "2 of 2 files applied" in your_feed(kernel, files='[Path("feb.csv")]', store='Path("books")', **drafting)
    store = lab.Store("books")
    commit = store.commit
    assert "Yes: " in your_feed(kernel, store=books)
    assert "Refused: towns.csv lacks the columns" in your_feed(kernel, files='"towns.csv"', store=books)
    assert "has other totals" in your_feed(kernel, files='"feb.csv"', store=books, by='"Payée"', **drafting)
    assert (store.commit, store.feeds()) == (commit, ["jan"])
    assert store.totals("jan")["total"].cast(pl.String).to_list() == ["119.20", "1.00"]

    assert "1 of 1 files applied" in your_feed(kernel, files='"towns.csv"', store=books, feed='"places"')
    assert "Refused: Set `feed` to one of this store's, jan, places," in your_feed(
        kernel, files='"feb.csv"', store=books
    )


def test_a_query_of_ones_own_needs_no_prediction_and_the_questions_can_be_asked_twice(kernel):
    session = Session(kernel, "questions")
    session.edit("currency = 'JPY' ORDER BY rate DESC", "currency = 'SEK' ORDER BY rate")
    again = ['ask("mine"', 'ask("largest_move"', "handed-over", 'run.claim("lines"']
    shown = "".join(map(session.run, ["records = 100_000", "import csv", "def ask", *again, *again]))
    assert "ERROR" not in shown and "SEK" in shown, shown
    assert shown.count("PASS") == shown.count("2 rows compared, none different") == 2


def test_a_plot_shows_an_empty_month_as_a_gap_and_names_in_other_scripts_as_written(tmp_path, monkeypatch):
    name, font = "\N{SCRIPT SMALL G} Ltd", font_manager.findfont("STIXGeneral")  # a letter that the usual font lacks
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(font)])
    store, contract = lab.Store(tmp_path), lab.Contract.parse(CONTRACT)
    days = ["2026-01-05", "2026-02-05", "2026-04-05"]
    store.ingest(contract, pl.DataFrame({"id": [1, 2, 3], "payee": name, "paid": days, "amount": "1.00"}))
    figure = overview(store.batches("pay"), store.totals("pay"), contract)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each letter that it draws as a box
        assert figures.png(figure) and b"STIXGeneral" in figures.vector(figure, "pdf")
    axes = figure.axes[0]
    drawn = [(axes.xaxis.get_major_formatter()(x), f"{y:g}") for x, y in axes.lines[0].get_xydata()]
    assert drawn == [("2026-01", "1"), ("2026-02", "1"), ("2026-03", "nan"), ("2026-04", "1")]
