"""Commands that write and check evidence packs, and that put a pipeline under faults."""

from __future__ import annotations

import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import CommandGroup, scheduler_option, together, wants_json
from lab.cli.printing import print_json, say, show, tell
from lab.errors import LabError, NotFound

if TYPE_CHECKING:
    from lab.evidence.model import NotebookRun
    from lab.evidence.plan import RunPlan
    from lab.trials.faults.checks import Judgement
    from lab.trials.faults.history import History

SUBJECTS = (
    "SUBJECT is lab, lab-tiny, duckdb, sqlite, dlt, delta, iceberg, sqlite-utils, broken/NAME, FILE.toml, "
    "FILE.py:CLASS or MODULE:CLASS. With command/ before it, a class gets a new process for each operation."
)

section = CommandGroup("Experiments")

run_options = together(
    click.option("-p", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter."),
    click.option("--out", type=Path, metavar="DIR", help="Default: $LAB_EVIDENCE, or ./evidence."),
)


@section.command(store=False)
@click.argument("notebooks", metavar="[NOTEBOOK]...", nargs=-1)
@click.option("--profile", type=click.Choice(["smoke", "standard", "large"]), help="The size. Default: standard.")
@click.option("--sweep", type=Path, metavar="FILE", help="Run a YAML file's grid, or resume it.")
@run_options
def run(
    notebooks: Sequence[str],
    profile: str | None,
    sweep: Path | None,
    parameters: Sequence[tuple[str, str]],
    out: Path | None,
) -> int:
    """Run notebooks and write an evidence pack. A NOTEBOOK is a name such as tour, or a path; by default all run."""
    from lab.evidence import model, plan

    if sweep and notebooks:
        raise LabError("a sweep file names its own notebook; give either that file or notebooks")
    if sweep:
        wanted = plan.sweep(sweep, profile, parameters)
    else:
        wanted = plan.notebooks(notebooks, profile or "standard", parameters)
    root = execute(wanted, out, resumable=bool(sweep))
    status = model.manifest(root).status
    failure = "The run failed. " if status == "failed" else ""
    tell(f"{failure}Report: {root / 'index.html'}\n{root}", {"pack": root, "status": status})
    return int(status == "failed")


@section.command(store=False)
@click.argument("pack", type=Path)
@click.option("--run-code", is_flag=True, help="For a value that was made with Python: let the pack's Python run.")
def verify(pack: Path, run_code: bool) -> int:
    """Check a pack's hashes and derive its verdicts, or its value, again. No Python in it is run unless you say so."""
    if (pack / "value.json").exists():
        return verify_value(pack, run_code)
    from lab.evidence import report, verify

    result = verify.verify(pack)
    failed = [run for run in result.manifest.runs if run.error] if result.manifest else []
    status = "damaged" if result.problems else "failed" if failed else "complete"
    if wants_json():
        for name, claim in result.claims.items():
            print_json({"claim": name, "verdict": claim.verdict, "figure": claim.figure})
        print_json({"pack": pack, "status": status, "files": result.files, "problems": result.problems})
    elif result.problems:
        say("\n".join([*result.problems, f"{pack} does not verify."]))
    else:
        for name, claim in result.claims.items():
            say(f"{claim.verdict:8} {name}: {claim.figure}")
        say(f"{result.files} files match their hashes. Derived again: {report.tally(result.claims.values())}.")
        for run in failed:
            say(f"The pack is a true record of a failed run. {run.name}: {run.error}")
    return int(status != "complete")


def verify_value(pack: Path, run_code: bool) -> int:
    import polars as pl

    from lab.evidence.value.checking import check

    result = check(pack, run_code=run_code)
    status = "damaged" if result.problems else "unconfirmed" if result.unconfirmed else "complete"
    if wants_json():
        rows = result.value.rows if result.value and not result.problems else None
        facts = {"files": result.accounts, "problems": result.problems, "unconfirmed": result.unconfirmed}
        print_json({"pack": pack, "status": status, "rows": rows} | facts)
    elif result.problems or result.value is None:
        say("\n".join([*result.problems, f"{pack} does not verify."]))
    else:
        show(pl.DataFrame(result.accounts, infer_schema_length=None).fill_null(0))
        say(f"\nThese files give this value of {result.value.subject}:")
        show(pl.DataFrame(result.value.rows))
        say("\n".join(result.unconfirmed) or "No record of them was left out.")
    return int(status != "complete")


@section.command(store=False)
@click.argument("pack", type=Path)
@click.option("--notebook", "notebooks", multiple=True, metavar="PATH", help="One that is not installed.")
@click.option("--sweep", type=Path, metavar="FILE", help="The sweep file, if its values are paths or commands.")
@run_options
def reproduce(
    pack: Path, notebooks: Sequence[str], sweep: Path | None, parameters: Sequence[tuple[str, str]], out: Path | None
) -> int:
    """Run a pack's notebooks again with its parameters, and say what differs."""
    from lab.evidence import plan, verify

    manifest = verify.intact(pack)
    # Unless the user gave paths of their own, whatever a word from the pack makes a notebook create is thrown away.
    isolated = not (parameters or notebooks or sweep)
    if sweep:
        wanted = plan.sweep(sweep, manifest.profile, parameters)
    else:
        wanted = plan.again(manifest, notebooks, parameters, isolated=isolated)
    with TemporaryDirectory(prefix="lab-") as empty:
        root = execute(wanted, out, cwd=Path(empty) if isolated else None)
    status: int = compare(pack, root)
    tell(root, {"pack": root, "reproduced": not status})
    return status


@section.command(store=False)
@click.argument("first", metavar="PACK", type=Path)
@click.argument("second", metavar="PACK", type=Path)
def compare(first: Path, second: Path) -> int:
    """Say what differs between two packs: results by digest, timings as ratios."""
    from lab.evidence.compare import compare

    items = compare(first, second)
    counts = Counter(item.status for item in items)
    for item in items:
        if item.status != "same" or item.kind == "run" or wants_json():
            tell(f"{item.status:8} {item.kind} {item.name}: {item.detail}", item._asdict())
    if not wants_json():
        say(f"Results and verdicts: {counts['same']} the same, {counts['differs']} different.")
    return int(bool(counts["differs"]) or not counts["same"])


@section.command(store=False)
@click.argument("folder", metavar="[DIR]", required=False, type=Path)
def packs(folder: Path | None) -> None:
    """List the packs in a folder, and write its index."""
    import polars as pl

    from lab.evidence import collection, pack

    folder = folder or pack.default_folder()
    if not any(folder.glob("*/SHA256SUMS")):
        raise NotFound(f"there is no pack in {folder}; `lab run` writes one")
    show(pl.DataFrame(collection.index(folder)))


def execute(plan: RunPlan, out: Path | None, *, resumable: bool = False, cwd: Path | None = None) -> Path:
    from lab.evidence import model, pack, report, runner

    def done(root: Path, run: NotebookRun, error: str | None) -> None:
        claims = report.tally(model.experiment(root, run).claims.values())
        seconds = int((run.ended - run.started).total_seconds()) if run.started and run.ended else None
        failure = f". FAILED: {error}" if error else ""
        facts = {"run": run.name, "claims": claims, "seconds": seconds, "error": error}
        tell(f"{run.name}: {claims} ({seconds} s){failure}", facts)

    # A scheduler's stop signal should leave the same honest pack as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return runner.execute(plan, (out or pack.default_folder()).resolve(), resumable=resumable, cwd=cwd, done=done)
    finally:
        signal.signal(signal.SIGTERM, before)


supply_options = together(
    click.option("--size", type=int, metavar="N", help="Records in each delivery. Default: 300."),
    click.option("--contract", metavar="FILE", help="Deliver your own files, which meet this contract."),
    click.option("--file", "files", multiple=True, metavar="FILE", help="One of those files; give two or more."),
)


@section.command(store=False, epilog=SUBJECTS)
@click.argument("subject")
@click.argument("text", metavar="SCHEDULE")
@click.option("--seed", default=0, help="Draws the deliveries, and each choice within a fault.")
@click.option("--shrink", is_flag=True, help="On failure, show the smallest schedule that still fails.")
@supply_options
def trial(subject: str, text: str, seed: int, shrink: bool, **supply: Any) -> int:
    """Run one fault schedule against a pipeline, and judge what happened.

    A SCHEDULE reads like 'deliver a; deliver b kill@7; read; deliver b'.
    """
    import msgspec

    from lab.trials.faults import campaign, checks, schedule, timeline

    (history,) = campaign.run(subject, [schedule.parse(text, seed, supply=schedule.Supply.chosen(**supply))])
    if shrink and checks.judge(history).verdict == "fail":
        history = campaign.shrink(history)
    story = "\n".join([*timeline.lines(history), "", timeline.conclusion(history)])
    tell(story, checks.summary(history) | {"entries": msgspec.to_builtins(history.entries)})
    return int(checks.judge(history).verdict not in ("pass", "detected"))


@section.command(store=False, epilog=SUBJECTS)
@click.argument("subject")
@click.option("--family", "families", multiple=True, metavar="NAME", help="Try only this family of faults; repeatable.")
@click.option("--random", type=click.IntRange(0, 1_000_000), default=100, metavar="N", help="Schedules to draw.")
@click.option("--seed", default=0, help="Draws them.")
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Run only each Nth enumerated schedule.")
@click.option("--thorough", is_flag=True, help="Try every point, even of an operation that has hundreds.")
@supply_options
@click.option("--journal", type=Path, metavar="FILE", help="Keep histories here, and resume from it.")
@click.option("--pack", is_flag=True, help="Write an evidence pack, in $LAB_EVIDENCE or ./evidence.")
@scheduler_option
def campaign(
    subject: str,
    families: Sequence[str],
    random: int,
    seed: int,
    every: int,
    thorough: bool,
    journal: Path | None,
    pack: bool,
    scheduler: str | None,
    **supply: Any,
) -> int:
    """Run every schedule that a pipeline can take, and some drawn at random.

    Exits 1 if it breaks a promise, or if a promise was never put to the test.
    """
    from tqdm import tqdm

    from lab.trials.faults import campaign, plans, schedule, timeline

    if pack and supply["contract"]:
        raise LabError("a pack holds every reading, and so would hold your records. Use --json for the verdicts alone.")
    plan = plans.Plan(subject, supply=schedule.Supply.chosen(**supply), families=families)
    schedules = plan.campaign(every=every, drawn=random, seed=seed, thorough=thorough)
    with spreading(scheduler) as spread:
        ran = campaign.run(subject, schedules, map=spread, journal=journal)
        found = list(announced(tqdm(ran, total=len(schedules), unit=" schedules", leave=False, disable=None)))
    kept, words = timeline.outcome(found, [promise for promise in plan.description.promises if promise in plan.wanted])
    click.echo(words, err=wants_json())
    if pack:
        from lab.evidence import campaigns

        settings = {"subject": subject, "families": list(families), "random": random, "seed": seed, "every": every}
        root = campaigns.write_pack(subject, found, settings | {"thorough": thorough, "size": plan.supply.size})
        tell(f"Report: {root / 'index.html'}", {"pack": root})
    return int(not kept)


def announced(histories: Iterable[History]) -> Iterator[tuple[History, Judgement]]:
    """Judge each history as it comes, and print the first failure of each kind."""
    from tqdm import tqdm

    from lab.trials.faults import campaign, checks, timeline

    shown = set()
    for history in histories:
        judgement = checks.judge(history)
        if wants_json():
            print_json(checks.summary(history))
        elif judgement.verdict == "fail" and judgement.kind not in shown:
            smallest = campaign.shrink(history) if judgement.promised else history
            if (kind := checks.judge(smallest).kind) not in shown:
                with tqdm.external_write_mode(sys.stdout):
                    say(f"{timeline.conclusion(smallest)}\n")
            shown |= {judgement.kind, kind}
        yield history, judgement


@contextmanager
def spreading(scheduler: str | None) -> Iterator[Any]:
    """A `map` over this Dask scheduler's workers, if one is named."""
    if not scheduler:
        yield None
        return
    from lab.scheduler import connected

    with connected(scheduler) as client:
        yield client.get_executor(pure=False).map
