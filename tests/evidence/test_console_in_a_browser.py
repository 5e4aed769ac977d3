"""`lab review` in Chromium, on a phone's screen and then a wide one. `make test-services` runs it on PostgreSQL too."""

import json
import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

import lab
from lab.notebooks import demonstration
from lab.store.findings import Control

MARKUP = "<img src=x onerror=window.ran=1> $x^2$ \\(y\\)"
PLAIN = """
name = "plain"
columns = { n = { type = "integer" }, who = { type = "text" } }
totals = { sum = "n", by = ["who"] }
policy = { max_invalid = 1 }
"""
COLUMNS = 'columns = { n = { type = "integer" }, who = { type = "text" } }\ntotals = { sum = "n" }'
WINDOW = """mode = "window"
window = { column = "on" }
columns = { n = { type = "integer" }, who = { type = "text" }, on = { type = "date" } }
"""
PEOPLE = "[columns]\n" + "".join(
    f'{name} = {{ type = "text", required = false }}\n' for name in ("a", "b", "c", "d", "name", "blank")
)
PATIENCE_MS = 120_000


@pytest.fixture
def served(store, location, tmp_path):
    """The server and its address, under a Jupyter configuration that asks for no token."""
    (tmp_path / "jupyter_server_config.json").write_text('{"IdentityProvider": {"token": ""}}')
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
    command = [sys.executable, "-c", "import lab.cli; lab.cli.main()", "review", "--no-browser", "--json"]
    environment = os.environ | homes | {"LAB_STORE": str(location)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as server:
        try:
            yield server, json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


class Reader:
    """Someone at the page. With CONSOLE_PICTURES=DIR, pictures of what they see are kept there."""

    def __init__(self, page):
        self.page, self.console = page, page.locator(".lab-console")
        page.set_default_timeout(PATIENCE_MS)

    def see(self, text, picture=None):
        """Without scrolling, up or sideways."""
        expect(self.console.get_by_text(text).first).to_be_in_viewport(timeout=PATIENCE_MS)
        expect(self.console).not_to_contain_text("Working…", timeout=PATIENCE_MS)
        assert self.console.locator(".screen").evaluate("screen => screen.scrollWidth <= screen.clientWidth")
        self.picture(picture)

    def picture(self, picture):
        if picture and (folder := os.environ.get("CONSOLE_PICTURES")):
            size = self.page.viewport_size
            for width in (390, 1280):
                self.page.set_viewport_size(size | {"width": width})
                self.page.screenshot(path=f"{folder}/{picture}-{width}.png")
            self.page.set_viewport_size(size)

    def click(self, label):
        self.console.get_by_role("button", name=label, exact=True).click()

    def open_row(self, text):
        self.console.locator(".pick", has_text=text).last.get_by_role("button").click()

    def visit(self, tab, title, feed):
        self.click(tab)
        self.see(f"{title} of ")
        self.console.locator("select").first.select_option(feed)
        self.see(f"{title} of {feed}")

    def type(self, **boxes):
        for name, words in boxes.items():
            self.console.get_by_placeholder(name, exact=True).fill(words)
            self.page.keyboard.press("Enter")


def test_a_review_from_the_first_page_to_a_decision_and_down_to_the_bytes(served, location, page, tmp_path):
    store, url = demonstration.build(tmp_path, location), served[1]
    (tmp_path / "<b>$a$.csv").write_text(f"n,who\n1,{MARKUP}\n{MARKUP},b\n")
    store.ingest(lab.Contract.parse(PLAIN), tmp_path / "<b>$a$.csv")
    address, elsewhere = urlsplit(url), []
    origin = f"http://127.0.0.1:{address.port}"
    page.route(
        lambda asked: not asked.startswith(origin), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.set_viewport_size({"width": 390, "height": 720})
    reader = Reader(page)
    console, see, click, open_row = reader.console, reader.see, reader.click, reader.open_row
    page.goto(origin + address.path)
    assert "/login" in page.url
    page.goto(url)
    see("Batches that wait", "waiting")
    open_row(store.batches("payments")["file"][-1])
    see("is held")
    page.keyboard.type("Rory Marsh")  # in JupyterLab these are shortcuts
    console.get_by_placeholder("actor").fill("ops")
    console.get_by_placeholder("reason").fill(MARKUP)
    see("Decide", "held")
    console.get_by_role("button", name="Release").dblclick()
    see("is now applied: 4 records accepted", "released")
    assert store.decisions(store.batches("payments")["batch"][-1])["reason"].to_list() == [None, MARKUP]
    expect(console.locator(".notice .bad")).to_have_count(0)

    for tab, text in {"Batches": "Newest first", "Arrivals": "Expected days", "Rejected": "Failed records"}.items():
        click(tab)
        see(text, tab)
    open_row("n/a")
    see("9002,,GBP,n/a,31/31/31,", "problems")

    click("Totals")
    console.get_by_placeholder("account").fill("b")
    page.keyboard.press("Enter")
    totals = store.totals("payments").filter(account="B")
    see(f"Totals: {totals.height}", "totals")
    expect(console.get_by_placeholder("account")).to_be_focused()
    open_row(str(totals["total"][0]))
    see(f"{totals['total'][0]} for account=B", "total")
    open_row("payments-")  # the last on the page, which on a phone has to be scrolled to
    see("As supplied", "source")
    open_row("What became of")
    see("Reached", "followed")

    page.set_viewport_size({"width": 1280, "height": 720})
    click("Trace")
    see("Trace a record of payments")
    console.locator("select").first.select_option("rates")
    console.get_by_placeholder("currency").fill("USD")
    page.keyboard.press("Enter")
    see("value.2", "trace")
    open_row("value@2")
    see("Calculation value@2", "calculation")

    click("Rejected")
    see("Rejected records of rates")
    console.locator("select").first.select_option("plain")
    open_row("onerror")
    see(f"{MARKUP},b", "markup")
    assert console.locator("img[src=x], b, mjx-container").count() == 0
    assert (page.evaluate("window.ran"), elsewhere) == (None, [])


def test_corrections_gaps_exports_and_searches_until_the_server_ends(served, store, location, page, tmp_path):
    server, url = served
    reader, now = Reader(page), datetime.now(UTC)
    console, see, click, open_row = reader.console, reader.see, reader.click, reader.open_row

    def deliver(feed, name, *rows, terms="", days_ago=0, header="n,who"):
        (tmp_path / name).write_text("\n".join([header, *rows, ""]))
        then = lab.Store(location, clock=lambda: now - timedelta(days=days_ago))
        contract = f'name = "{feed}"\n{terms}' + ("" if "columns" in terms else f"\n{COLUMNS}")
        control = Control(business_date=(now - timedelta(days=days_ago)).date()) if "calendar" in terms else None
        return then.ingest(lab.Contract.parse(contract), tmp_path / name, control=control).batch

    for days_ago in (365, *range(20, 3, -1), 0):
        terms = 'calendar = { every = "day", due = 23:59:59 }'
        deliver("daily", f"day-{days_ago}.csv", f"{days_ago},a", terms=terms, days_ago=days_ago)
    deliver("bank", "march.csv", "1000,a", "1500,a")
    deliver("bank", "march.csv", "1000,a", "50,a")
    deliver("keyed", "first.csv", *(f"{n},p{n}" for n in range(1, 13)), terms='key = ["who"]')
    deliver("keyed", "second.csv", *(f"{n + 100 * (n == 12)},p{n}" for n in range(1, 13)), terms='key = ["who"]')
    deliver("quoted", "cut.csv", "1,a", '2,"cut short')
    people = [f"{n},w,x,y,{'Müller' if n == 15 else 'Smith'}," for n in range(20)]
    deliver("people", "people.csv", *people, terms=PEOPLE, header="a,b,c,d,name,blank")
    for day, rows in {"mon": ["1,a", "2,b"], "tue": ["5,a"]}.items():
        deliver("orders", f"{day}.csv", *rows, terms='mode = "changes"\nkey = ["who"]')
        dated = ["7,c,2026-01-05", *(f"{row},2026-01-06" for row in rows)]
        deliver("recent", f"{day}.csv", *dated, terms=WINDOW, header="n,who,on")
        if day == "mon":
            store.export(store.calculate("names", sql="SELECT who, n FROM orders").id, volume=(5, 9))

    page.clock.install()
    page.goto(url)
    see("Batches that wait", "gaps")
    gap = ", ".join(str((now - timedelta(days=days_ago)).date()) for days_ago in (3, 2, 1))
    expect(console.locator(".pick", has_text="daily")).to_contain_text(gap)
    expect(console.locator(".pick", has_text="names@1 is behind orders")).to_have_count(1)

    # A due time passes while the page is open, and nobody clicks.
    due = datetime.now(UTC) + timedelta(seconds=2)
    deliver("punctual", "old.csv", "1,a", terms=f'calendar = {{ every = "day", due = {due:%H:%M:%S} }}', days_ago=1)
    click("Refresh")
    expect(console.locator("option", has_text="punctual")).to_have_count(1, timeout=PATIENCE_MS)
    see("Batches that wait")
    time.sleep(2)
    before = console.locator(".clock").inner_text()
    page.clock.fast_forward("01:01")
    expect(console.locator(".clock")).not_to_have_text(before, timeout=PATIENCE_MS)
    expect(console.locator(".pick", has_text="punctual")).to_contain_text("late", timeout=PATIENCE_MS)

    open_row("march.csv")
    see("march.csv is held", "correction")
    choices = console.locator(".choice")
    expect(choices.filter(has_text="Replace the earlier file")).to_contain_text("a total of 1050 ")
    expect(choices.filter(has_text="again")).to_contain_text("a total of 3550 ")
    expect(choices.filter(has_text="Discard")).to_contain_text("a total of 2500 ")
    reader.type(actor="ops", reason="reissued")
    click("Replace the earlier file, march.csv")
    see("march.csv is now applied")
    assert store.totals("bank")["total"].to_list() == [1050]

    click("Waiting")
    open_row("second.csv")
    see("second.csv is rejected", "conflict")
    expect(choices.filter(has_text="Replace the earlier file")).to_contain_text("a total of 178 ")
    open_row("records that differ")
    see("n=112")
    click("Back")
    reader.type(reason="reissued")
    click("Replace the earlier file, first.csv")
    see("second.csv is now applied")

    reader.visit("Totals", "Totals", "keyed")
    open_row("178")
    see("178 for all records")
    click("Next")
    see("11 to 12 of 12")
    held = deliver("keyed", "third.csv", "2,q", terms='key = ["who"]\npolicy = { records = [5, 50] }')
    store.release(held, actor="ops", reason="a quiet day")
    click("Refresh")
    see("180 for all records")
    see("11 to 13 of 13", "refreshed")

    click("Waiting")
    open_row("names.1")
    see("Export names.1 is held", "export")
    see("Rows: 2")
    reader.type(reason="two are enough")
    click("Release")
    see("Export names.1 is now prepared")
    open_row("calculation names@1")
    see("names@1 is behind orders")

    reader.visit("Totals", "Totals", "people")
    reader.type(name="muller")
    see("Records: 1", "found")
    see("Müller")
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        expect(console.locator('.pick [data-name="blank"]')).to_be_visible()

    reader.visit("Arrivals", "Arrivals", "daily")
    expect(console.locator(".line", has_text="day-0.csv")).to_contain_text(f"{now:%Y-%m-%d %H:%M:%S} UTC")
    see("Expected days", "arrivals")
    console.locator("select").last.select_option("missing (347)")
    see("1 to 10 of 347", "missing")

    for feed, mode in {"orders": "changes", "recent": "window"}.items():
        reader.visit("Batches", "Batches", feed)
        see(f"Mode: {mode}", mode)
        replaced = console.locator(".pick", has_text="mon.csv").locator('[data-name="replaced"]')
        expect(replaced).to_have_text("1" if mode == "changes" else "3")

    reader.visit("Rejected", "Rejected records", "quoted")
    open_row("never closes")
    see('2,"cut short', "quote")

    (kernel,) = psutil.Process(server.pid).children()
    page.reload()
    open_row("cut.csv")
    reader.type(actor="ops", reason="too late")
    assert psutil.wait_procs([kernel], timeout=PATIENCE_MS / 1000)[1] == []

    lost = page.get_by_text("The connection is lost")
    expect(lost).to_be_hidden()
    server.terminate()
    expect(lost).to_be_visible(timeout=PATIENCE_MS)
    reader.picture("lost")
