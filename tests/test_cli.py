import subprocess
import sys
from importlib.metadata import version

import pytest

from lab.cli import SECTIONS, main


def test_help_lists_every_command_under_its_section(capsys):
    assert main(["--help"]) == 0
    printed = capsys.readouterr().out
    for section in SECTIONS:
        listed = printed.partition(f"\n{section.title}:\n")[2].partition("\n\n")[0]
        assert [line.split()[0] for line in listed.splitlines() if line[2] != " "] == list(section.commands)
        assert all(main([name, "-h"]) == 0 for name in section.commands)


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"lab {version('traceable-lab')}\n"


def test_declaring_the_commands_imports_no_heavy_library():
    code = "import sys; before = set(sys.modules); import lab.cli; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"lab", "click", "lazy_loader"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Delivering and deciding"),
        ("total pay", "total"),
        ("totals", "FEED"),
        ("totals pay --as-of yesterday", "a commit's number"),
        ("totals pay --effective-on 31/01/2026", "31/01/2026"),
        ("records pay account", "COLUMN=VALUE"),
        ("release b1 --actor me", "--reason"),
        ("due --max-age soon", "36h"),
        ("purge pay --actor me --reason old", "--before or --batch"),
        ("exports pay.1 --data --checks", "one of"),
        ("review --port 70000", "65535"),
    ],
)
def test_a_wrong_call_exits_2_and_names_its_cause(words, cause, capsys):
    assert main(words.split()) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and cause in printed.err


def test_a_query_may_open_with_a_comment(store, capsys):
    assert main(["sql", "-- a=1\nSELECT 7 AS n", "--json", "--store", str(store.location)]) == 0
    assert capsys.readouterr().out == '{"n": 7}\n'
