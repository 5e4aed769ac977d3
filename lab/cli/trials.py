"""Commands that put a pipeline under faults."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lab.cli import experimenting
from lab.cli.options import scheduler_option, together, wants_json
from lab.cli.printing import print_json, say, tell
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.trials.faults.campaign import Replayed
    from lab.trials.faults.history import History

SUBJECTS = (
    "SUBJECT is lab, lab-tiny, duckdb, sqlite, dlt, delta, iceberg, sqlite-utils, broken/NAME, FILE.toml, "
    "FILE.py:CLASS or MODULE:CLASS. With command/ before it, a class gets a new process for each operation."
)

section = experimenting.section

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

    with closing(campaign.run(subject, [schedule.parse(text, seed, supply=schedule.Supply.chosen(**supply))])) as ran:
        history, replayed = next(ran), None
        if checks.judge(history).verdict == "fail":
            history = campaign.shrink(history) if shrink else history
            replayed = campaign.replay(history)
    judged = replayed.history if replayed else history
    story = "\n".join([*timeline.lines(history), "", timeline.conclusion(judged, replayed)])
    more = {"replayed": replayed and str(replayed), "entries": msgspec.to_builtins(history.entries)}
    tell(story, checks.summary(history) | {"causes": checks.judge(judged).causes} | more)
    return int(checks.judge(history).verdict not in ("pass", "detected"))


@section.command(store=False, epilog=SUBJECTS)
@click.argument("subject")
@click.option("--family", "families", multiple=True, metavar="NAME", help="Try only this family of faults; repeatable.")
@click.option("--random", type=click.IntRange(0, 1_000_000), default=100, metavar="N", help="Schedules to draw.")
@click.option("--seed", default=0, help="Draws them.")
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Run only each Nth enumerated schedule.")
@click.option("--thorough", is_flag=True, help="Try every point, even of an operation that has hundreds.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), metavar="N", help="Stop after so long.")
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
    minutes: float | None,
    journal: Path | None,
    pack: bool,
    scheduler: str | None,
    **supply: Any,
) -> int:
    """Run every schedule that a pipeline can take, and some drawn at random, the most telling first.

    Exits 1 if it breaks a promise, or if a promise was never put to the test.
    """
    from tqdm import tqdm

    from lab.trials.faults import campaign, checks, plans, schedule, timeline

    if pack and supply["contract"]:
        raise LabError("a pack holds every reading, and so would hold your records. Use --json for the verdicts alone.")
    deadline = minutes and time.monotonic() + 60 * minutes
    plan = plans.Plan(subject, supply=schedule.Supply.chosen(**supply), families=families)
    schedules = plan.campaign(every=every, drawn=random, seed=seed, thorough=thorough)
    found, examples, interrupted = [], campaign.Examples(shrinking=not wants_json()), False
    with ExitStack() as stack:
        spread = None
        if scheduler:
            from lab.scheduler import connected

            spread = stack.enter_context(connected(scheduler)).get_executor(pure=False).map
        ran = stack.enter_context(
            closing(campaign.run(subject, schedules, map=spread, journal=journal, deadline=deadline))
        )
        try:
            for history in tqdm(ran, total=len(schedules), unit=" schedules", leave=False, disable=None):
                found.append((history, checks.judge(history)))
                announce(history, examples.offer(history))
        except KeyboardInterrupt:
            interrupted = True
    for example in examples.held_back():
        click.echo(f"{timeline.conclusion(example.history, example)}\n", err=wants_json())
    kept, words = timeline.outcome(found, [promise for promise in plan.description.promises if promise in plan.wanted])
    click.echo(words, err=wants_json())
    if untried := schedules[len(found) :]:
        click.echo(timeline.untried(untried), err=wants_json())
    if interrupted:
        raise KeyboardInterrupt
    if pack:
        from lab.evidence import campaigns

        settings = {"subject": subject, "families": list(families), "random": random, "seed": seed, "every": every}
        settings |= {"first": len(found)} if untried else {}
        root = campaigns.write_pack(subject, found, settings | {"thorough": thorough, "size": plan.supply.size})
        tell(f"Report: {root / 'index.html'}", {"pack": root})
    return int(not kept)


def announce(history: History, example: Replayed | None) -> None:
    from tqdm import tqdm

    from lab.trials.faults import checks, timeline

    if wants_json():
        print_json(checks.summary(history) | {"replayed": example and str(example)})
    elif example:
        with tqdm.external_write_mode(sys.stdout):
            say(f"{timeline.conclusion(example.history, example)}\n")
