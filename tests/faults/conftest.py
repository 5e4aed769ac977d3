import json
import sys

import pytest

from lab.trials.faults import syscalls

SHOW = """
import csv, json, pathlib, sys
lines = [cells for file in pathlib.Path(sys.argv[1]).glob("all") for cells in csv.reader(file.open(encoding="utf-8"))]
print(json.dumps({"versions": {"v1": {"events": [cells[:3] for cells in lines]}}}))
"""


@pytest.fixture
def watching():
    if reason := syscalls.unavailable():
        pytest.skip(reason)


@pytest.fixture
def command(tmp_path):
    """Makes a subject of a program that gets the place and the file, and keeps its records in `all`."""

    def save(words, promises=(), **more):
        settings = {
            "promises": promises,
            "deliver": [*words, "{place}", "{file}"],
            "read": [sys.executable, "-S", "-c", SHOW, "{place}"],
        }
        path = tmp_path / "it's mine.toml"
        path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in (settings | more).items()))
        return str(path)

    return save
