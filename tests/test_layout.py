import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import grimp
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lab.evidence import catalogue
from lab.evidence.verify import verify

ROOT = Path(__file__).parents[1]


def test_imports_run_one_way():
    linter = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_module_is_on_an_import_circle():
    """grimp counts late and type-only imports too."""
    graph = grimp.build_graph("lab", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, which names a circle
    assert order.index("lab.store.ledger") < order.index("lab.api")


def test_the_oracle_imports_only_the_standard_library():
    graph = grimp.build_graph("lab", include_external_packages=True, cache_dir=None)
    oracle = {name for name in graph.modules if f"{name}.".startswith("lab.trials.oracle.")}
    imported = set().union(*map(graph.find_modules_directly_imported_by, oracle)) - oracle
    assert "csv" in imported
    assert imported - sys.stdlib_module_names == set()


def test_nothing_outside_the_pipeline_reaches_through_a_stores_context():
    paths = [path for half in ("trials", "evidence", "cli") for path in (ROOT / "lab" / half).rglob("*.py")]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [(path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute)]
    assert attributes and [file for file, attribute in attributes if attribute == "context"] == []


def test_no_two_classes_share_a_name():
    sources = (path.read_text() for path in (ROOT / "lab").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert "Store" in names and [name for name, count in names.items() if count > 1] == []


def test_the_lock_pins_every_dependency_and_holds_no_address():
    lines = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.!+]+( ;[^/]+)?", line)] == []
    pins = [re.split(r"==| ;", line)[:2] for line in lines]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            versions = [version for name, version in pins if name == canonicalize_name(wanted.name)]
            assert versions and all(version in wanted.specifier for version in versions), f"{wanted}: run `make lock`"


@pytest.mark.parametrize("name", catalogue.installed())
def test_a_notebook_is_committed_executed_and_names_no_machine(name):
    notebook = catalogue.find(name)
    cells = [cell for cell in catalogue.read(notebook.path).cells if cell.cell_type == "code"]
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
    assert all(cell.execution_count for cell in cells), "nbval compares nothing in a cell that was not executed"
    assert not re.findall(r"""[\s"'=(]/(?:home|Users|root|tmp|var)/\S+""", notebook.path.read_text())


def test_published_packs_verify_and_stay_small():
    listed = re.findall(r"\]\(([^/]+)/README.md\)", (ROOT / "evidence" / "README.md").read_text())
    if not listed:
        pytest.skip("no pack is published")
    for root in (ROOT / "evidence" / name for name in listed):
        result = verify(root)
        assert (result.problems, result.manifest.status, result.manifest.code.dirty) == ([], "complete", False)
        assert sum(path.stat().st_size for path in root.rglob("*") if path.is_file()) < 10_000_000


def test_the_version_is_the_same_wherever_it_is_stated():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
