"""The manual's examples run, each page in its own empty folder, top to bottom.

- A fence with title="name" is saved under that name. Other `python` and `sh` fences are run, and `toml` is parsed.
- A fence that is titled with a notebook's name is added to that notebook as a cell.
- A `text output` fence is what the last example printed, with … for any text that differs from run to run.
- Python names, shell variables and the directory carry over from fence to fence.
- A shell line that is meant to be refused ends in `# exits 1` (or 2).
- A reference page's folder starts with the files that the guide saves.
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
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt

import lab
from lab.cli import SECTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE = ROOT / "docs" / "guide.md"
every_page = pytest.mark.parametrize("page_path", PAGES, ids=lambda path: path.name)


def fences(text):
    """Each fence, with the name of the file that it is titled with, if any."""
    for token in MarkdownIt().parse(text):
        if token.type == "fence":
            title = re.search(r'title="([^"]+)"', token.info)
            yield token, title and Path(title[1])


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".ipynb":
        path.write_text(content, encoding="utf-8")
        return
    notebook = nbformat.read(path, 4) if path.exists() else nbformat.v4.new_notebook()
    notebook.cells.append(nbformat.v4.new_code_cell(content))
    nbformat.write(notebook, path)


def run_examples(text, monkeypatch):
    names, printed = {"__name__": "__main__"}, ""
    for fence, path in fences(text):
        language, line = fence.info.partition(" ")[0], fence.map[0] + 1
        if path:
            save(path, fence.content)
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
    elif page_path != GUIDE:
        for fence, path in fences(GUIDE.read_text(encoding="utf-8")):
            if path:
                save(path, fence.content)
    run_examples(page_path.read_text(encoding="utf-8"), monkeypatch)


def test_files_names_and_variables_carry_over_between_examples(folder, monkeypatch):
    examples = [
        'csv title="in/a.csv"\n7',
        "sh\ncd in; N=$(cat a.csv)",
        "python\nn = 6",
        "sh\necho $N > b\nfalse  # exits 1",
    ]
    examples.append("python\nopen('c', 'x').close() if int(open('b').read()) == n + 1 else None")
    run_examples("".join(f"```{fence}\n```\n" for fence in examples), monkeypatch)
    assert (folder / "in" / "c").exists()


WRONG_OUTPUT = "sh\necho 1 2 3\n```\n```text output\n1 … 4"


@pytest.mark.parametrize(
    "fence", ["sh\nfalse\ntrue", "sh\ntrue  # exits 1", "python\nassert 0", "toml\nname = ", WRONG_OUTPUT]
)
def test_a_broken_example_fails(fence, folder, monkeypatch):
    with pytest.raises((AssertionError, tomllib.TOMLDecodeError)):
        run_examples(f"```{fence}\n```\n", monkeypatch)


def links(page_path):
    """The file and the heading that each of a page's relative links names."""
    inline = [child for token in MarkdownIt().parse(page_path.read_text()) for child in token.children or []]
    for target in (token.attrs.get("href") or token.attrs.get("src") for token in inline):
        if target and ":" not in target:
            path, _, heading = target.partition("#")
            yield (page_path.parent / path).resolve() if path else page_path, heading


def anchors(page_path):
    tokens = MarkdownIt().parse(page_path.read_text())
    headings = [text.content for opening, text in pairwise(tokens) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_files_and_headings(page_path):
    assert [path for path, _ in links(page_path) if not path.exists()] == []
    assert [
        (path.name, heading) for path, heading in links(page_path) if heading and heading not in anchors(path)
    ] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "index.md"
    assert {path for path, _ in links(index)} == set(ROOT.glob("docs/*.md")) - {index}


def test_the_notebooks_links_to_the_manual_lead_to_headings():
    text = "".join(path.read_text() for path in ROOT.glob("notebooks/*.ipynb"))
    targets = re.findall(r"\]\(\.\./(docs/[\w-]+\.md)#?([\w-]*)\)", text)
    assert targets
    assert [(page, heading) for page, heading in targets if heading not in {"", *anchors(ROOT / page)}] == []


def test_every_command_is_documented_under_its_heading_in_the_help():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    documented = dict(part.split("\n", 1) for part in text.split("\n## ")[1:])
    for section in SECTIONS:
        assert [
            name for name in section.commands if not re.search(rf"`lab {name}[ `]", documented[section.title])
        ] == []
