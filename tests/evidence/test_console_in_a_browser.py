"""`lab review` in Chromium, on a phone's screen and then a wide one. `make test-services` runs it on PostgreSQL too."""

import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import lab
from lab.notebooks import demonstration

MARKUP = "<img src=x onerror=window.ran=1> $x^2$ \\(y\\)"
PLAIN = """
name = "plain"
columns = { n = { type = "integer" }, who = { type = "text" } }
totals = { sum = "n", by = ["who"] }
policy = { max_invalid = 1 }
"""
PATIENCE_MS = 120_000


@pytest.fixture
def served(location, tmp_path):
    """The demonstration and a file full of markup, under a Jupyter configuration that asks for no token."""
    store = demonstration.build(tmp_path, location)
    (tmp_path / "<b>$a$.csv").write_text(f"n,who\n1,{MARKUP}\n{MARKUP},b\n")
    store.ingest(lab.Contract.parse(PLAIN), tmp_path / "<b>$a$.csv")
    (tmp_path / "jupyter_server_config.json").write_text('{"IdentityProvider": {"token": ""}}')
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
    command = [sys.executable, "-c", "import lab.cli; lab.cli.main()", "review", "--no-browser", "--json"]
    environment = os.environ | homes | {"LAB_STORE": str(location)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as server:
        try:
            yield store, json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


def test_a_review_from_the_first_page_to_a_decision_and_down_to_the_bytes(served, page, tmp_path):
    store, url = served
    address, elsewhere = urlsplit(url), []
    origin = f"http://127.0.0.1:{address.port}"
    page.route(
        lambda asked: not asked.startswith(origin), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.set_viewport_size({"width": 390, "height": 720})
    page.set_default_timeout(PATIENCE_MS)
    page.goto(origin + address.path)
    assert "/login" in page.url
    page.goto(url)
    console = page.locator(".lab-console")

    def see(text, picture=None):
        """Without scrolling, up or sideways."""
        expect(console.get_by_text(text).first).to_be_in_viewport(timeout=PATIENCE_MS)
        expect(console).not_to_contain_text("Working…", timeout=PATIENCE_MS)
        assert console.locator(".screen").evaluate("screen => screen.scrollWidth <= screen.clientWidth")
        if picture:
            page.screenshot(path=tmp_path / f"{picture}.png")

    def click(label):
        console.get_by_role("button", name=label, exact=True).click()

    def open_row(text):
        console.locator(".pick", has_text=text).last.get_by_role("button").click()

    see("Batches that wait", "waiting")
    open_row("held")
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
    click("Follow this record")
    see("What became of record", "followed")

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
