"""Commands that write, check and compare evidence packs."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from lab.cli._parts import Commands, command, print_json, say, show
from lab.errors import LabError, NotFound

if TYPE_CHECKING:
    from lab.evidence.model import Run
    from lab.evidence.plan import Plan


def register(commands: Commands) -> None:
    running = command(commands, "run", run, store=False)
    running.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help="a name such as tour, or a path; default: all"
    )
    running.add_argument("--profile", choices=["smoke", "standard", "large"], help="the size; default: standard")
    running.add_argument("--sweep", type=Path, metavar="FILE", help="run a YAML file's grid, or resume it")
    command(commands, "verify", verify, store=False).add_argument("pack", type=Path, metavar="PACK")
    again = command(commands, "reproduce", reproduce, store=False)
    again.add_argument("pack", type=Path, metavar="PACK")
    again.add_argument("--notebook", action="append", default=[], metavar="PATH", help="one that is not installed")
    for parser in (running, again):
        parser.add_argument(
            "-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a parameter"
        )
        parser.add_argument("--out", type=Path, metavar="DIR", help="default: $LAB_EVIDENCE, or ./evidence")
    command(commands, "compare", compare, store=False).add_argument("packs", nargs=2, type=Path, metavar="PACK")
    command(commands, "packs", packs, store=False).add_argument("folder", nargs="?", type=Path, metavar="DIR")


def run(arguments: argparse.Namespace) -> int:
    """Run notebooks and write an evidence pack."""
    from lab.evidence import model, plan

    if arguments.sweep and arguments.notebooks:
        raise LabError("a sweep file names its own notebook; give either that file or notebooks")
    if arguments.sweep:
        wanted = plan.sweep(arguments.sweep, arguments.profile, arguments.parameters)
    else:
        wanted = plan.notebooks(arguments.notebooks, arguments.profile or "standard", arguments.parameters)
    root = _execute(wanted, arguments, resumable=bool(arguments.sweep))
    status = model.manifest(root).status
    if arguments.json:
        print_json({"pack": root, "status": status})
    else:
        say(f"{'The run failed. ' * (status == 'failed')}Report: {root / 'index.html'}\n{root}")
    return int(status == "failed")


def verify(arguments: argparse.Namespace) -> int:
    """Check a pack's hashes and derive its verdicts again, running none of its code."""
    from lab.evidence import report, verify

    result = verify.verify(arguments.pack)
    failed = [run for run in result.manifest.runs if run.error] if result.manifest else []
    status = "damaged" if result.problems else "failed" if failed else "complete"
    if arguments.json:
        for name, claim in result.claims.items():
            print_json({"claim": name, "verdict": claim.verdict, "figure": claim.figure})
        print_json({"pack": arguments.pack, "status": status, "files": result.files, "problems": result.problems})
    elif result.problems:
        say("\n".join([*result.problems, f"{arguments.pack} does not verify."]))
    else:
        for name, claim in result.claims.items():
            say(f"{claim.verdict:8} {name}: {claim.figure}")
        say(f"{result.files} files match their hashes. Derived again: {report.tally(result.claims.values())}.")
        for run in failed:
            say(f"The pack is a true record of a failed run. {run.name}: {run.error}")
    return int(status != "complete")


def reproduce(arguments: argparse.Namespace) -> int:
    """Run a pack's notebooks again with its parameters, and say what differs."""
    from lab.evidence import plan, verify

    wanted = plan.again(verify.intact(arguments.pack), arguments.notebook, arguments.parameters)
    # Unless the user gave paths of their own, whatever a word from the pack makes a notebook create is thrown away.
    with TemporaryDirectory(prefix="lab-") as empty:
        root = _execute(wanted, arguments, cwd=None if arguments.parameters or arguments.notebook else Path(empty))
    status = _compare(arguments.pack, root, arguments)
    if arguments.json:
        print_json({"pack": root, "reproduced": not status})
    else:
        say(root)
    return status


def compare(arguments: argparse.Namespace) -> int:
    """Say what differs between two packs: results by digest, timings as ratios."""
    return _compare(arguments.packs[0], arguments.packs[1], arguments)


def packs(arguments: argparse.Namespace) -> None:
    """List the packs in a folder, and write its index."""
    import polars as pl

    from lab.evidence import pack, report

    folder = arguments.folder or pack.default_folder()
    if not any(folder.glob("*/SHA256SUMS")):
        raise NotFound(f"there is no pack in {folder}; `lab run` writes one")
    show(pl.DataFrame(report.index(folder)), arguments)


def _execute(plan: Plan, arguments: argparse.Namespace, *, resumable: bool = False, cwd: Path | None = None) -> Path:
    from lab.evidence import model, pack, report, runner

    def done(root: Path, run: Run, error: str | None) -> None:
        claims = report.tally(model.findings(root, run).claims.values())
        seconds = int((run.ended - run.started).total_seconds()) if run.started and run.ended else None
        if arguments.json:
            print_json({"run": run.name, "claims": claims, "seconds": seconds, "error": error})
        else:
            say(f"{run.name}: {claims} ({seconds} s){f'. FAILED: {error}' if error else ''}")

    # A scheduler's stop signal should leave the same honest pack as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out = (arguments.out or pack.default_folder()).resolve()
        return runner.execute(plan, out, resumable=resumable, cwd=cwd, done=done)
    finally:
        signal.signal(signal.SIGTERM, before)


def _compare(first: Path, second: Path, arguments: argparse.Namespace) -> int:
    from lab.evidence.compare import compare

    items = compare(first, second)
    same, different = (sum(item.status == status for item in items) for status in ("same", "differs"))
    for item in items:
        if arguments.json:
            print_json(item._asdict())
        elif item.status != "same":
            say(f"{item.status:8} {item.kind} {item.name}: {item.detail}")
    if not arguments.json:
        say(f"Results and verdicts: {same} the same, {different} different.")
    return int(bool(different) or not same)
