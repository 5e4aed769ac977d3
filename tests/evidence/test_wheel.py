import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from lab.evidence import provenance

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_a_notebook_outside_the_checkout_whatever_kernel_is_registered(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    carried = {path.name for path in (tmp_path / "site/lab/notebooks").iterdir()}
    assert carried == {path.name for path in ROOT.glob("notebooks/[!._]*")}

    stale = tmp_path / "jupyter/kernels/python3"
    stale.mkdir(parents=True)
    (stale / "kernel.json").write_text('{"argv": ["false"], "display_name": "Another", "language": "python"}')
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "JUPYTER_PATH": str(tmp_path / "jupyter")}
    command = [Path(sys.executable).with_name("lab"), "run", "tour", "--profile", "smoke", "--out", "packs"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    manifest = json.loads(Path(printed.splitlines()[-1], "manifest.json").read_text())
    assert (manifest["status"], manifest["code"]["commit"]) == ("complete", None)
    carried = Path(printed.splitlines()[-1], provenance.SOURCES)
    assert all(any(carried.glob(pattern)) for patterns in provenance.CARRIED.values() for pattern in patterns)
