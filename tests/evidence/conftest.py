import hashlib
import json
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat import v4

from lab.cli import main

HOSTILE = '<script>document.title="run"</script><img src=x> | *a* [b](c)'

SUMS = f"""
import os
import polars as pl
import matplotlib.pyplot as plt
from lab.evidence import Experiment
run = Experiment("sums", "Do the sums agree?")
print(run.scratch / "store", os.environ["A_TOKEN"])
run.observe("found", pl.DataFrame({{"account": ["A", {HOSTILE!r}], "total": [records, 2]}}))
run.observe("oracle", pl.DataFrame({{"total": [2, records], "account": [{HOSTILE!r}, "A"]}}))
run.claim("exact", "Totals equal the oracle's.", scope={HOSTILE!r}, check="equal", of=["found", "oracle"])
---
run.history("pids", pl.DataFrame({{"pid": [os.getpid()], "store": [str(run.scratch / "store")]}}))
run.timings("load", pl.DataFrame({{"way": ["csv"] * 3, "lab_s": [records * 0.3] * 3, "plain_s": [2.0, 1.0, 3.0]}}))
run.bar("fast", "Quick.", scope="", check="median_ratio", of="load", subject="lab_s", baseline="plain_s", at_most=1)
run.not_run("s3", "It holds on S3.", "no bucket was given")
tried = pl.DataFrame({{"faults": [["kill"], [{HOSTILE!r}, "kill"]], "verdict": ["pass", "unknown"], "subject": "lab"}})
tried = tried.with_columns(replay=pl.Series(["lab trial lab 'deliver a'", "=lab trial lab read"]), raw=pl.lit("{{}}"))
run.history("trials", tried, show=["verdict", "faults", "replay"])
matrix = pl.DataFrame({{"fault": ["kill", {HOSTILE!r}], "lab": ["pass", "unknown"], "other": "not run"}})
run.table("matrix", matrix, "Faults", cases="trials", row="faults", column="subject")
figure, axes = plt.subplots()
axes.set(title="Nothing moved", xlabel=str(run.scratch / "store"))
axes.set_yticks([0.5], [os.environ["A_TOKEN"]], fontsize=7)
run.figure("flat", figure)
how = dict(scope="", check="rows", of="trials", where={{"verdict": "unknown"}}, expected=1)
run.finding("lost", "Another tool loses rows.", cause="It never syncs.", replay="lab trial other read", **how)
run.answer(f"Yes, for all {{records}} records.")
run.limits(["Power loss."])
---
run.finish()
"""


def write_notebook(path, parameters, source, **settings):
    cells = [
        v4.new_markdown_cell(f"# A question\n{HOSTILE}\n\n[The manual](../docs/packs.md)"),
        v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}),
    ]
    cells += [v4.new_code_cell(cell.strip()) for cell in source.split("\n---\n")]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel, "lab": settings}), path)
    return str(path)


@pytest.fixture
def notebook():
    return write_notebook


@pytest.fixture
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """The path of a notebook that uses every part of an Experiment."""
    path = tmp_path_factory.mktemp("notebooks") / "07-sums.ipynb"
    return write_notebook(path, "records = 5\nsource = ''\npassword = ''", SUMS, standard={"records": 10})


@pytest.fixture(scope="session")
def sealed(sums, tmp_path_factory):
    out = tmp_path_factory.mktemp("evidence")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_TOKEN", "hunter2-in-the-environment")
        given = ["-p", "source", "/srv/Alice Smith/march.csv", "-p", "password", "hunter2"]
        given += ["--author", "Sums: a study group", "--licence", "cc-by-4.0"]
        assert main(["run", sums, "--out", str(out), *given]) == 0
    return next(out.glob("*/manifest.json")).parent


@pytest.fixture
def pack(sealed, tmp_path):
    """A copy of that notebook's pack, to damage at will."""
    return Path(shutil.copytree(sealed, tmp_path / sealed.name))


@pytest.fixture
def forge(pack):
    """Edit a JSON file, if one is named, and make the hashes agree, as a careful forger would."""

    def forged(name=None, edit=None):
        if name:
            content = json.loads((pack / name).read_text())
            edit(content)
            (pack / name).write_text(json.dumps(content))
        files = [path for path in pack.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
        lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(pack)}\n" for path in files]
        (pack / "SHA256SUMS").write_text("".join(lines))

    return forged
