"""Fault trials: replay one schedule, or run a campaign against a subject."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lab.cli._parts import Commands, command, print_json, say
from lab.errors import LabError

SUBJECT = "lab, duckdb, sqlite, dlt, delta, broken/NAME, FILE.toml, FILE.py:CLASS or MODULE:CLASS"


def trial(arguments: argparse.Namespace) -> int:
    """Run one fault schedule against a pipeline, and judge what happened."""
    import msgspec

    from lab.trials.faults import campaign, checks, schedule, timeline

    (history,) = campaign.run(arguments.subject, [schedule.parse(arguments.schedule, arguments.seed)])
    if arguments.shrink and checks.judge(history).verdict == "fail":
        history = campaign.shrink(history)
    judgement = checks.judge(history)
    if arguments.json:
        print_json(checks.summary(history) | {"entries": msgspec.to_builtins(history.entries)})
    else:
        say("\n".join([*timeline.lines(history), "", timeline.conclusion(history)]))
    return int(judgement.verdict != "pass")


@contextmanager
def spreading(scheduler: str | None) -> Iterator[Any]:
    """A `map` over this Dask scheduler's workers, if one is named."""
    from lab.cluster.locations import needing_cluster

    if not scheduler:
        yield None
        return
    with needing_cluster():
        from lab.cluster.dask import connected
    with connected(scheduler) as client:
        yield client.get_executor(pure=False).map


def run_campaign(arguments: argparse.Namespace) -> int:
    """Run every schedule that a pipeline can take, and some drawn at random. Exit 1 if it breaks a promise."""
    from tqdm import tqdm

    from lab.trials.faults import campaign, checks, plans, timeline

    if not 0 <= arguments.random <= 1_000_000 or arguments.every < 1:
        raise LabError("--random must be from 0 to 1,000,000, and --every at least 1")
    plan = plans.Plan(arguments.subject)
    schedules = [*plan.written(), *[*plan.enumerated(), *plan.timed(20), *plan.flips(4)][:: arguments.every]]
    schedules += [plan.drawn(arguments.seed, number) for number in range(arguments.random)]
    counts: Counter[str] = Counter()
    shown = set()
    with spreading(arguments.scheduler) as spread:
        ran = campaign.run(arguments.subject, schedules, map=spread, journal=arguments.journal)
        for history in tqdm(ran, total=len(schedules), unit=" schedules", leave=False, disable=None):
            verdict, problems, families, promised, _ = checks.judge(history)
            counts[verdict if promised or verdict != "fail" else "unpromised"] += 1
            if arguments.json:
                print_json(checks.summary(history))
            elif problems and (kind := (problems[0].check, promised, *families)) not in shown:
                shown.add(kind)
                with tqdm.external_write_mode(sys.stdout):
                    say(f"{timeline.conclusion(campaign.shrink(history) if promised else history)}\n")
    if not arguments.json:
        say(
            f"{len(schedules):,} schedules: {counts['pass']:,} passed, {counts['fail']:,} broke a promise, "
            f"{counts['unpromised']:,} failed where nothing was promised, {counts['unknown']:,} undecided."
        )
    return int(bool(counts["fail"]) or not counts["pass"])


def register(commands: Commands) -> None:
    one = command(commands, "trial", trial, store=False)
    one.add_argument("subject", metavar="SUBJECT", help=SUBJECT)
    one.add_argument("schedule", metavar="SCHEDULE", help="such as 'deliver a; deliver b kill@7; read; deliver b'")
    one.add_argument("--seed", type=int, default=0, help="draws the deliveries, and each choice within a fault")
    one.add_argument("--shrink", action="store_true", help="on failure, show the smallest schedule that still fails")

    many = command(commands, "campaign", run_campaign, store=False)
    many.add_argument("subject", metavar="SUBJECT", help=SUBJECT)
    many.add_argument("--random", type=int, default=100, metavar="N", help="how many schedules to draw; default 100")
    many.add_argument("--seed", type=int, default=0, help="draws them")
    many.add_argument("--every", type=int, default=1, metavar="N", help="run only each Nth enumerated schedule")
    many.add_argument("--journal", type=Path, metavar="FILE", help="keep histories here, and resume from it")
    many.add_argument("--scheduler", metavar="ADDRESS", help="run the trials on this Dask scheduler's workers")
