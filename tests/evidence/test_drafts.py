"""Cells that a person runs: in a kernel, and in a real JupyterLab."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from jupyter_client.manager import start_new_kernel
from playwright.sync_api import expect

from lab.cli import main

PATIENCE_MS = 180_000
BEGIN = """import polars as pl
from lab.evidence import Experiment
run = Experiment("dice", "How many rolls?")"""
ROLL = """run.observe("rolls", pl.DataFrame({"roll": range(count)}))
run.claim("all", "Each is there.", scope="", check="rows", of="rolls", expected=count)
run.answer(f"There are {count} rolls.")"""
DRAW = """import matplotlib.pyplot as plt
figure, axes = plt.subplots()
axes.set_title("Flat")
run.figure("flat", figure)"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    manager, client = start_new_kernel(cwd=str(tmp_path_factory.mktemp("kernel")))
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run(client, tmp_path):
    """Runs cells as if in a new kernel, and returns the lines of the last one's traceback."""

    def run(*cells):
        replies = [client.execute_interactive(cell, allow_stdin=True, output_hook=id, timeout=300) for cell in cells]
        return "\n".join(replies[-1]["content"].get("traceback", [])).splitlines()

    run(f"import os; os.environ['LAB_EVIDENCE'] = {str(tmp_path)!r}", "%reset -f in")
    return run


def test_a_run_by_hand_is_a_draft_that_names_a_parameter_which_changed_midway(run, tmp_path, capsys):
    assert run("count = 3\nseed = 0", BEGIN, ROLL, "count = 5\nseed = 0", "run.finish()") == []
    (draft,) = tmp_path.glob("lab-drafts/dice/*/")
    assert "count changed midway" in (draft / "index.html").read_text()
    assert main(["verify", str(draft)]) == 1 and "this is a draft" in capsys.readouterr().out
    assert run(BEGIN, ROLL, "run.finish()") == []
    (draft,) = tmp_path.glob("lab-drafts/dice/*/")
    manifest = json.loads((draft / "manifest.json").read_text())
    assert manifest["draft"] == "its cells were run by hand"
    assert manifest["runs"][0]["parameters"] == {"count": 5, "seed": 0}
    assert list(tmp_path.rglob("SHA256SUMS")) == []


def test_a_draft_keeps_nothing_of_a_cell_that_was_typed_and_deleted(run, tmp_path):
    typed = ['supplier = "Zebedee"', 'payee = "Yolanda"', "print(payee)", "raise ValueError(payee)", "odd = {[1]: 2}"]
    assert run(typed[0], "count = 3\nrates = {(1, 2): 3}", BEGIN, *typed[1:], ROLL, "run.finish()") == []
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"There are 3 rolls." in kept and b"Zebedee" not in kept and b"Yolanda" not in kept


def test_the_advice_after_a_renamed_claim_leads_to_a_run_that_ends_well(run):
    failing = ROLL.replace("expected=count", "expected=0").replace('"all"', '"old"')
    (line,) = run("count = 3", BEGIN, failing, ROLL, "run.finish()")
    assert "old (3 rows, expected 0)" in line and line.endswith("run all the cells again")
    assert run("count = 3", BEGIN, ROLL, "run.finish()") == []


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("run.observe('rolls', {'roll': [1]})", "must be a polars DataFrame, and is a dict"),
        ("run.history('rolls', pl.DataFrame({'roll': [1]}), show=['rol'])", '"rol"'),
        ("run.claim('c', '', scope='', check='all_true', of='rolls', column='rol')", '"rol"'),
        ("run.claim('c', '', scope='', check='rows', of='rolls', expcted=1)", "expcted"),
        ("pl.DataFrame({'roll': [1]}).filter(rol=1)", '"rol"'),
        ("pl.read_csv('jnauary.csv')", "jnauary.csv"),
        ("run.require(False, 'Set count.')", "Set count."),
    ],
)
def test_a_mistake_is_one_line_and_its_traceback_can_be_asked_for(run, mistake, named):
    (line,) = run("count = 3", BEGIN, ROLL, mistake)
    assert named in line
    assert run("import sys; assert sys.last_traceback and not hasattr(sys.last_value, '_render_traceback_')") == []


@pytest.fixture
def jupyterlab(tmp_path):
    """Its address. It has no settings of the user's, and fetches neither news nor extensions."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    root = tmp_path / "project"
    root.mkdir()
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--IdentityProvider.token=for-this-test", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=root, env=os.environ | homes) as server:
        try:
            while server.poll() is None and not any(tmp_path.glob("runtime/jpserver-*-open.html")):
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_in_jupyterlab_a_new_notebook_with_a_changed_parameter_opens_its_report(jupyterlab, page, tmp_path):
    page.route(lambda url: url.startswith("http") and not url.startswith(jupyterlab), lambda route: route.abort())
    page.set_default_timeout(PATIENCE_MS)
    page.goto(f"{jupyterlab}/lab?token=for-this-test")
    page.locator('.jp-LauncherCard[data-category="Notebook"]').first.click()
    page.get_by_text("| Idle").wait_for()
    editors = page.locator(".jp-Notebook .jp-Cell .cm-content")
    for number, source in enumerate(["count = 3", f"{BEGIN}\n{ROLL}\n{DRAW}", "run.finish()"]):
        editors.nth(number).fill(source)
        page.keyboard.press("Shift+Enter")
    page.get_by_text("Parameters: count = 3").wait_for()

    editors.first.fill("count = 7")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
    page.get_by_text("Parameters: count = 7").wait_for()
    page.screenshot(path=tmp_path / "notebook.png")
    page.get_by_role("link", name="Open the report").click()

    report = page.frame_locator(".jp-HTMLViewer iframe")
    expect(report.locator(".answers")).to_contain_text("There are 7 rolls.", timeout=PATIENCE_MS)
    expect(report.locator(".draft")).to_contain_text("This is a draft")
    expect(report.locator(".chip")).to_have_css("background-color", "rgb(218, 243, 233)")
    assert report.get_by_alt_text("Flat").bounding_box()["height"] > 200
    page.screenshot(path=tmp_path / "report.png")
    report.get_by_role("link", name="How many rolls?").click()
    expect(report.locator("section:target")).to_contain_text("count = 7", timeout=30_000)

    page.locator(".lm-DockPanel-tabBar").get_by_text("Untitled.ipynb").click()
    page.get_by_role("link", name="data", exact=True).click()
    rows = page.frame_locator(".jp-HTMLViewer:visible iframe").locator("body")
    expect(rows).to_contain_text("How each verdict was derived", timeout=PATIENCE_MS)
