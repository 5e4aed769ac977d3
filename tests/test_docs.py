"""The manual's examples run, each page in its own empty folder, top to bottom.

- A fence with title="name" is saved under that name. Other `python` and `sh` fences are run, and `toml` is parsed.
- A `text output` fence is what the last example printed, with … for any text that differs from run to run.
- Python names, shell variables and the directory carry over from fence to fence.
- A shell line that is meant to be refused ends in `# exits 1` (or 2).
- The README's folder also has .venv and notebooks, as a clone does. Set-up commands go in a `console` fence.
"""

import ast
import io
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import lab
from lab.cli import SECTIONS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page_path", PAGES, ids=lambda path: path.name)


def run_examples(text, monkeypatch):
    names, printed = {"__name__": "__main__"}, ""
    for fence in (token for token in MarkdownIt().parse(text) if token.type == "fence"):
        language, line = fence.info.partition(" ")[0], fence.map[0] + 1
        if title := re.search(r'title="([^"]+)"', fence.info):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(fence.content, encoding="utf-8")
        elif language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * line + fence.content, "<the page>", "exec"), names)
            printed = output.getvalue()
        elif language in ("sh", "bash"):
            printed = run_shell(fence.content, line, monkeypatch)
        elif fence.info == "text output":
            pattern = ".*".join(map(re.escape, trimmed(fence.content).split("…")))
            assert re.fullmatch(pattern, trimmed(printed), re.DOTALL), f"line {line} should show:\n{printed}"
        elif language == "toml" and {"name", "columns"} <= tomllib.loads(fence.content).keys():
            lab.Contract.parse(fence.content)


def trimmed(text):
    return "\n".join(line.rstrip() for line in text.strip("\n").splitlines())


def run_shell(script, line, monkeypatch):
    assert not re.search(r"\b(pip install|git clone)\b", script), f"line {line}: set-up belongs in a console fence"
    script = re.sub(r"(?m)^(.+?)\s+# exits (\d)\b.*$", r"status=0; \1 || status=$?; test $status = \2", script)
    after = f"{sys.executable!r} -c 'import os; print(); print(dict(os.environ))'"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-aeo", "pipefail", "-c", script + after], text=True, **streams)
    assert done.returncode == 0, f"the fence at line {line} failed:\n{script}\n{done.stdout}"
    printed, _, environment = done.stdout.rstrip().rpartition("\n")
    variables = ast.literal_eval(environment)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(variables["PWD"])
    return printed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith("LAB_")]:
        monkeypatch.delenv(name)
    return tmp_path


@every_page
def test_the_examples_run(page_path, folder, monkeypatch, request):
    if page_path.name == "servers.md":
        request.getfixturevalue("services")
    if page_path.parent == ROOT:
        (folder / ".venv").symlink_to(sys.prefix)
        shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    run_examples(page_path.read_text(encoding="utf-8"), monkeypatch)


def test_files_names_and_variables_carry_over_between_examples(folder, monkeypatch):
    fences = [
        'csv title="in/a.csv"\n7',
        "sh\ncd in; N=$(cat a.csv)",
        "python\nn = 6",
        "sh\necho $N > b\nfalse  # exits 1",
    ]
    fences.append("python\nopen('c', 'x').close() if int(open('b').read()) == n + 1 else None")
    run_examples("".join(f"```{fence}\n```\n" for fence in fences), monkeypatch)
    assert (folder / "in" / "c").exists()


WRONG_OUTPUT = "sh\necho 1 2 3\n```\n```text output\n1 … 4"


@pytest.mark.parametrize(
    "fence", ["sh\nfalse\ntrue", "sh\ntrue  # exits 1", "python\nassert 0", "toml\nname = ", WRONG_OUTPUT]
)
def test_a_broken_example_fails(fence, folder, monkeypatch):
    with pytest.raises((AssertionError, tomllib.TOMLDecodeError)):
        run_examples(f"```{fence}\n```\n", monkeypatch)


@every_page
def test_links_lead_to_files(page_path):
    inline = [child for token in MarkdownIt().parse(page_path.read_text()) for child in token.children or []]
    targets = [str(token.attrs.get("href") or token.attrs.get("src") or "").partition("#")[0] for token in inline]
    assert [path for path in targets if ":" not in path and not (page_path.parent / path).exists()] == []


def test_every_command_is_documented_under_its_heading_in_the_help():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    documented = dict(part.split("\n", 1) for part in text.split("\n## ")[1:])
    for section in SECTIONS:
        assert [
            name for name in section.commands if not re.search(rf"`lab {name}[ `]", documented[section.title])
        ] == []
