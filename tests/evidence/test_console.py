import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import ipywidgets as w
import polars as pl
import pytest
from playwright.sync_api import expect

import lab
from lab import thresholds
from lab.cli import main
from lab.evidence.console import Console, demonstration, paging

MARKUP = "<img src=x onerror=window.ran=1> $x^2$ \\(y\\)"
PLAIN = """
name = "plain"
columns = { n = { type = "integer" }, who = { type = "text" } }
totals = { sum = "n", by = ["who"] }
"""


def shown(widget):
    return widget.value if isinstance(widget, w.HTML) else "".join(map(shown, getattr(widget, "children", ())))


def visit(console, panel):
    console.tabs.selected_index = console.tabs.children.index(panel)
    assert 'class="bad"' not in panel.notice.value + console.notice.value
    return panel


@pytest.fixture
def store(tmp_path):
    return lab.Store(tmp_path / "store")


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(name, *rows, contract=PLAIN):
        (tmp_path / name).write_text("\n".join(["n,who", *rows, ""]))
        return store.ingest(lab.Contract.parse(contract), tmp_path / name).batch

    return deliver


def test_pages_of_records_meet_exactly_across_batches_and_segments(store, deliver, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 64)
    for start in (1, 41):
        deliver(f"{start}.csv", *(f"{n},{'ab'[n % 3 > 0]}" for n in range(start, start + 40)))
    view = store.view("plain")
    assert len(list(view.outputs(view.parts[0]))) > 1
    pages = [paging.records(view, {"who": "b"}, offset, 7)["n"].to_list() for offset in range(0, 63, 7)]
    assert [n for page in pages for n in page] == [n for n in range(1, 81) if n % 3]


def test_a_record_found_by_one_problem_is_shown_with_all_of_them(store, deliver):
    deliver("bad.csv", *["x,a"] * 11, "y,")
    console = Console(store)
    rejected = visit(console, console.rejected)
    assert "1 to 10 of 12" in shown(rejected)
    rejected.listing.on.click()
    assert rejected.listing.page["record"].to_list() == [11, 12]
    rejected.kind.index = 2
    assert rejected.listing.page.select("record", "column").rows() == [(12, ["n", "who"])]
    rejected.listing.buttons[0].click()
    assert "<pre>y,</pre>" in shown(rejected)
    rejected.source.follow.click()
    assert console.trace.records.page["outcome"].to_list() == ["invalid"]


def test_a_decision_needs_an_actor_a_reason_and_any_choice_of_overlap(store, deliver):
    deliver("a.csv", "1,a", "2,a")
    rejected, held = deliver("b.csv", "x,a"), deliver("c.csv", "2,a", "3,a")
    batches = Console(store).batches
    batches.listing.buttons[0].click()
    batches.release.click()
    assert "needs both an actor and a reason" in shown(batches)
    batches.actor.value, batches.reason.value, batches.overlap.value = "ops", "sent twice", "duplicate"
    batches.release.click()
    assert store.totals("plain")["total"].to_list() == [6]
    assert store.decisions(held).select("status", "actor", "reason").row(-1) == ("applied", "ops", "sent twice")
    assert batches.form.children == ()

    batches.listing.buttons[1].click()
    for decide in (batches.retry, batches.discard):
        batches.reason.value = decide.description
        decide.click()
    assert store.decisions(rejected).select("status", "reason").rows()[1:] == [
        ("rejected", "Retry"),
        ("discarded", "Discard"),
    ]


def test_every_panel_opens_an_empty_unprocessed_or_purged_store(store, deliver):
    console = Console(store)
    assert "has had no delivery yet" in shown(console)

    def tour():
        console.refresh.click()
        return "".join(shown(visit(console, panel)) for panel in console.tabs.children)

    store.submit(lab.Contract.parse(PLAIN), pl.DataFrame({"n": [5], "who": ["a"]}))
    assert "Nothing has been applied" in tour()
    store.purge("plain", batches=[deliver("a.csv", "1,a")], actor="ops", reason="asked")
    assert "1 records of plain were purged" in tour()


def test_a_store_that_is_not_there_is_refused_and_not_made(tmp_path, capsys):
    assert main(["review", "--store", str(tmp_path / "typo")]) == 2
    assert "there is no store" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def served(tmp_path):
    """`lab review` on the demonstration and a hostile file, under a Jupyter configuration that asks for no token."""
    store = demonstration.build(tmp_path)
    (tmp_path / "<b>$a$.csv").write_text(f"n,who\n1,{MARKUP}\n{MARKUP},b\n")
    store.ingest(lab.Contract.parse(PLAIN + "policy = { max_invalid = 1 }"), tmp_path / "<b>$a$.csv")
    (tmp_path / "jupyter_server_config.json").write_text('{"IdentityProvider": {"token": ""}}')
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
    command = [sys.executable, "-c", "import lab.cli; lab.cli.main()", "review", "--store", "store", "--no-browser"]
    with subprocess.Popen([*command, "--json"], cwd=tmp_path, env=os.environ | homes, stdout=subprocess.PIPE) as server:
        try:
            yield store, json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


def test_the_console_works_in_jupyterlab(served, page, tmp_path):
    store, url = served
    address, elsewhere = urlsplit(url), []
    origin = f"http://127.0.0.1:{address.port}"
    page.route(
        lambda asked: not asked.startswith(origin), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.set_viewport_size({"width": 1400, "height": 1500})
    page.set_default_timeout(120_000)
    page.goto(origin + address.path)
    assert "/login" in page.url

    page.goto(url)
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    console = page.locator(".lab-console")

    def see(*texts, picture=None):
        for text in texts:
            expect(console).to_contain_text(text, use_inner_text=True, timeout=120_000)
        if picture:
            page.screenshot(path=tmp_path / f"{picture}.png")

    def open_row(text):
        console.locator(".pick:visible", has_text=text).first.get_by_role("button").click()

    def go(tab, feed=None):
        console.get_by_role("tab", name=tab).click()
        if feed:
            console.locator("select").first.select_option(feed)

    open_row("held")
    console.get_by_placeholder("actor").fill("ops")
    console.get_by_placeholder("reason").fill(MARKUP)
    see("is held", picture="batches")
    console.get_by_role("button", name="Release").click()
    see("is now applied: 4 records accepted", MARKUP)
    assert store.decisions(store.batches("payments")["batch"][-1])["reason"][-1] == MARKUP

    go("Arrivals")
    see("came late", "missing", picture="arrivals")
    go("Rejected")
    open_row("n/a")
    see("9002,,GBP,n/a,31/31/31,", picture="rejected")

    go("Totals")
    total = store.totals("payments").row(0, named=True)
    open_row(str(total["total"]))
    see(f"Records behind {total['total']}")
    open_row("payments-")
    see("as supplied", picture="totals")
    console.get_by_role("button", name="Follow this record").click()
    see("Reached", f"total={total['total']}")

    go("Trace", "rates")
    expect(console.get_by_placeholder("id", exact=True)).to_have_count(0, timeout=120_000)
    console.get_by_placeholder("currency").last.fill("USD")
    console.get_by_role("button", name="Trace", exact=True).click()
    open_row("value.2")
    see("value@1", "value@2", "value.1", "History", picture="trace")

    go("Rejected", "plain")
    open_row("onerror")
    see(f"{MARKUP},b", "<b>$a$.csv", picture="markup")
    go("Totals")
    see(MARKUP)
    assert console.locator("img[src=x], b, mjx-container").count() == 0
    assert (page.evaluate("window.ran"), elsewhere) == (None, [])
