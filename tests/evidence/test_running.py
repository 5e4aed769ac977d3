"""`lab run`: parameters, failures, sweeps and interruptions."""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat import v4

from lab.cli import main
from lab.evidence import load, plan

# Notes each start, and stops its parent at the size that a file named `stop` asks for.
COUNTING = """
import os, pathlib, time
with open("started", "a") as started:
    print(size, file=started)
if pathlib.Path("stop").exists() and size == 2:
    os.kill(os.getppid(), int(pathlib.Path("stop").read_text()))
    time.sleep(30)
from lab.evidence import Experiment
Experiment("count", "How many?").finish()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LAB_EVIDENCE")


def manifest():
    (path,) = Path("evidence").glob("*/manifest.json")
    return json.loads(path.read_text())


def spawn(*words):
    return subprocess.run([Path(sys.executable).with_name("lab"), *words], capture_output=True).returncode


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-p", "recrods", "3"], "unknown parameter 'recrods'; there are: password, records, source. Did you mean"),
        (["-p", "records", "many"], "records takes a value like 5, and was given 'many'"),
        (["-p", "records", "1.5"], "records takes a value like 5"),
        (["-p", "records", "1", "-p", "records", "2"], "given twice"),
        (["--licence", "mine"], "takes one SPDX identifier"),
        (["--licence", "MIT OR 0BSD"], "takes one SPDX identifier"),
        (["nonesuch"], "no notebook is named 'nonesuch'"),
        (["review"], "review cannot be run into a pack: it is a console"),
    ],
)
def test_a_wrong_call_runs_nothing(sums, words, message, capsys):
    assert main(["run", sums, *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("evidence").exists()


def test_values_take_the_type_of_their_default_and_profiles_build_on_each_other(notebook):
    cell = "a = 1\nb = 1\nc = 1\nrate = 0.5\nlabel = ''\nfiles = []\nsizes = (1,)\nquick = True\nstore = None"
    path = notebook("n.ipynb", cell, "", standard={"a": 2, "b": 2}, large={"b": 3})
    words = [("c", "010"), ("rate", "1e-3"), ("label", "007"), ("files", "a: 1.csv"), ("files", "no")]
    words += [("sizes", "[1_000, 2]"), ("sizes", "3"), ("quick", "false"), ("store", "12:30")]
    assert plan.notebooks([path], "large", words).runs[0].parameters == {
        **{"a": 2, "b": 3, "c": 10, "rate": 0.001, "label": "007", "files": ["a: 1.csv", "no"]},
        **{"sizes": [1000, 2, 3], "quick": False, "store": "12:30"},
    }


def test_a_notebook_can_stay_out_of_a_default_run(notebook, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.evidence.catalogue.FOLDER", tmp_path)
    notebook("01-first.ipynb", "", "")
    notebook("02-console.ipynb", "", "", skip=["smoke"])
    notebook("03-never.ipynb", "", "", no_pack="it makes no claims")
    wanted = plan.notebooks([], "smoke", [])
    assert ([step.name for step in wanted.runs], wanted.skipped) == (["first"], ["console"])
    assert [step.name for step in plan.notebooks(["console"], "smoke", []).runs] == ["console"]


def test_every_way_to_end_early_is_a_failed_run_in_the_pack(notebook, capsys):
    endings = {"raises": "open('/srv/in/a.csv')", "exits": "raise SystemExit(0)", "dies": "import os; os._exit(1)"}
    assert main(["run", *(notebook(f"{name}.ipynb", "", source) for name, source in endings.items())]) == 1
    printed = capsys.readouterr().out
    assert "No such file or directory: '/srv/in/a.csv'" in printed
    pack = Path(printed.splitlines()[-1])
    errors = [run["error"] for run in manifest()["runs"]]
    assert [error.partition(":")[0] for error in errors] == ["FileNotFoundError", "Unfinished", "DeadKernelError"]
    assert "This run failed" in (pack / "index.html").read_text()
    assert not any("/srv/in" in path.read_text() for path in pack.rglob("*.*") if path.is_file())
    assert main(["verify", str(pack)]) == 1
    assert "a true record of a failed run" in capsys.readouterr().out


def test_a_stopped_run_leaves_a_pack_that_says_so(notebook):
    Path("stop").write_text(str(signal.SIGTERM.value))
    assert spawn("run", notebook("count.ipynb", "size = 2", COUNTING), notebook("next.ipynb", "", "")) == 1
    assert [run["error"] for run in manifest()["runs"]] == ["Interrupted", "Interrupted before it started"]


def test_a_killed_sweep_resumes_into_the_same_pack(notebook, capsys):
    notebook("count.ipynb", "size = 0", COUNTING)
    Path("sweep.yaml").write_text("notebook: count.ipynb\ngrid:\n  size: [1, 2]\n")
    Path("stop").write_text(str(signal.SIGKILL.value))
    assert spawn("run", "--sweep", "sweep.yaml") == -signal.SIGKILL
    pack = f"evidence/{manifest()['id']}"
    assert main(["verify", pack]) == 1
    assert "the run was killed, or is still going" in capsys.readouterr().out
    Path("stop").unlink()
    assert main(["run", "--sweep", "sweep.yaml"]) == 0
    assert Path("started").read_text().split() == ["1", "2", "2"]
    assert [(run["name"], run["parameters"]) for run in manifest()["runs"]] == [
        ("count-001", {"size": 1}),
        ("count-002", {"size": 2}),
    ]
    assert main(["verify", pack]) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {sise: [1]}", "Did you mean size"),
        ("grid: {size: [a]}", "size takes a value like 0"),
        ("grid: {size: 1}", "is not a sweep"),
        ("grid: {size: []}", "makes 0 runs"),
        (f"grid: {{size: {list(range(1000))}}}", "makes 1,000 runs"),
        ("grid: {size: [1]}\nparameters: {size: 2}", "both fixed and in the grid"),
    ],
    ids=range(6),
)
def test_a_wrong_sweep_runs_nothing(notebook, text, message, capsys):
    notebook("count.ipynb", "size = 0", COUNTING)
    Path("sweep.yaml").write_text(f"notebook: count.ipynb\n{text}")
    assert main(["run", "--sweep", "sweep.yaml"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("evidence").exists()


SUBJECTS = """
import polars as pl
from lab.evidence import Experiment
run = Experiment("subjects", "Which?")
run.observe("seen", pl.DataFrame({"subject": [subject], "limit": [limit]}))
assert subject != "broken/lost", "it lost a record"
run.finish()
"""


def test_infinity_reaches_the_notebook_and_comes_back_from_the_pack(notebook):
    path = notebook("subjects.ipynb", "subject = 'lab'\nlimit = 0.5\nmost = 5\nleast = None", SUBJECTS)
    assert main(["run", path, "-p", "limit", "inf", "-p", "most", "inf", "-p", "least", "-Infinity"]) == 0
    (pack,) = Path("evidence").glob("*/")
    assert main(["reproduce", str(pack), "--notebook", path]) == 0
    assert load("seen").select("limit", "most", "least").rows() == [(math.inf, math.inf, -math.inf)] * 2


def test_a_sweep_over_subjects_reproduces_its_failure_too(notebook, capsys):
    path = notebook("subjects.ipynb", "subject = ''\nlimit = 1", SUBJECTS)
    Path("lab").mkdir()
    Path("sweep.yaml").write_text("notebook: subjects.ipynb\ngrid:\n  subject: [lab, broken/lost]\n")
    assert main(["run", "--sweep", "sweep.yaml"]) == 1
    again = ["reproduce", f"evidence/{manifest()['id']}", "--notebook", path]
    assert main(again) == 0
    assert "failed in both: AssertionError: it lost a record" in capsys.readouterr().out
    assert main([*again, "-p", "subject", "lab"]) == 2
    assert "a sweep over subject" in capsys.readouterr().err


def test_a_sweep_over_files_is_reproduced_from_its_sweep_file(notebook, capsys):
    path = notebook("subjects.ipynb", "subject = ''\nlimit = 1", SUBJECTS)
    Path("sweep.yaml").write_text("notebook: subjects.ipynb\ngrid:\n  subject: [a.toml, b.toml]\n")
    assert main(["run", "--sweep", "sweep.yaml"]) == 0
    again = ["reproduce", f"evidence/{manifest()['id']}"]
    assert main([*again, "--notebook", path]) == 2
    assert "give it again with --sweep FILE" in capsys.readouterr().err
    assert main([*again, "--sweep", "sweep.yaml"]) == 0


def test_a_killed_run_names_no_folder_and_is_not_resumed_for_another_file_of_that_name(notebook):
    notebook("count.ipynb", "size = 0\nfile = ''", COUNTING)
    Path("sweep.yaml").write_text("notebook: count.ipynb\ngrid:\n  size: [2]\n")
    Path("stop").write_text(str(signal.SIGKILL.value))
    assert spawn("run", "--sweep", "sweep.yaml", "-p", "file", "mine/jan.csv") == -signal.SIGKILL
    assert manifest()["runs"][0]["parameters"]["file"] == "…/jan.csv"
    Path("stop").unlink()
    assert main(["run", "--sweep", "sweep.yaml", "-p", "file", "yours/jan.csv"]) == 0
    assert len(list(Path("evidence").glob("*/manifest.json"))) == 2


def test_a_module_beside_a_notebook_is_imported_from_any_folder_and_carried_if_it_was_used(notebook):
    Path("study").mkdir()
    Path("study/dice.py").write_text("SIDES = 6\n")
    Path("study/diary.py").write_text("")
    source = SUBJECTS.replace("[limit]", "[__import__('dice').SIDES]")
    path = notebook("study/subjects.ipynb", "subject = 'lab'\nretired = 1", source)
    assert main(["run", path]) == 0
    (pack,) = Path("evidence").glob("*/")
    assert {path.name: path.read_text() for path in pack.glob("subjects/*.py")} == {"dice.py": "SIDES = 6\n"}
    notebook(path, "subject = 'lab'", source)
    assert main(["reproduce", str(pack), "--notebook", path]) == 0


def test_a_notebook_with_no_tag_takes_and_states_the_parameters_of_its_first_cell_of_literals():
    sources = ["note = 'unread'", "subject = 'lab'\nlimit = 1", SUBJECTS]
    nbformat.write(v4.new_notebook(cells=list(map(v4.new_code_cell, sources))), "Untitled.ipynb")
    assert main(["run", "Untitled.ipynb", "-p", "limit", "7"]) == 0
    assert manifest()["runs"][0]["parameters"] == {"subject": "lab", "limit": 7}
    assert load("seen")["limit"].to_list() == [7]
