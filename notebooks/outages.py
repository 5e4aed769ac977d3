"""Schedules for our pipeline on servers: named outages, and each fault at each request.

`python -m lab.notebooks.outages` runs all of the second kind. With `2 4` it runs the second of four equal parts.
"""

import os
import re
import sys
from collections.abc import Iterator
from random import Random

from tqdm import tqdm

from lab.notebooks import services
from lab.trials.faults import campaign, runner, timeline
from lab.trials.faults.checks import in_words, judge, tally
from lab.trials.faults.history import History
from lab.trials.faults.plans import NETWORK, Plan
from lab.trials.faults.schedule import Schedule, Supply, parse
from lab.trials.faults.trial import requests_among

LOADERS, CLUSTER, WITH_BROKER = (f"shipped/{name}.toml" for name in ("postgres", "cluster", "cluster-broker"))
SUPPLY = Supply(size=30)

# `{db COMMIT}` stands for an operation's last such request.
OUTAGES = {
    "lose a COMMIT": (CLUSTER, "deliver a; deliver b lose-request@{db COMMIT}"),
    "lose a COMMIT's answer": (CLUSTER, "deliver a; deliver b lose-answer@{db COMMIT}"),
    "delay a COMMIT past its retry": (CLUSTER, "deliver a; deliver b delay@{db COMMIT}"),
    "lose the object store's answer": (CLUSTER, "deliver a; deliver b lose-answer@{s3 PUT}"),
    "crash PostgreSQL": (CLUSTER, "deliver a; deliver b crash@{db COMMIT}"),
    "cut the power after a COMMIT": (CLUSTER, "deliver a; deliver b power@{s3 PUT}; read; deliver b"),
    "kill a queue worker": (WITH_BROKER, "submit a; dispatch; work kill@work; recover"),
    "crash RabbitMQ with a new queue": (WITH_BROKER, "submit a; dispatch crash@ack; recover"),
}
# RabbitMQ takes seconds to start, so it runs only where the fault is at one of its own requests.
SCENES = {
    CLUSTER: (
        "first delivery",
        "delivery",
        "submission",
        "dispatch",
        "work",
        "correction",
        "withdrawal",
        "purge",
        "export",
    ),
    WITH_BROKER: ("dispatch", "work"),
}


def aimed(subject: str, text: str) -> Schedule:
    """The schedule, audited at its end. It is first run without its faults, to number the requests that it names."""
    actions = text.split("; ")
    if "{" in text:
        history, _ = runner.perform(subject, parse(re.sub(r" \S+@({.*?}|\w+)", "", text), supply=SUPPLY))
        for entry in history.entries:
            if entry.requests and (named := re.search(r"{(.*)}", actions[entry.action])):
                last = max(n for n, opening in enumerate(entry.requests, 1) if opening.startswith(named[1]))
                actions[entry.action] = actions[entry.action].replace(named[0], f"r{last}")
    return parse("; ".join([*actions, "audit"]), origin="outage", supply=SUPPLY)


def flipped(count: int) -> list[Schedule]:
    """A bit of the ledger's table is flipped. The crash before it makes PostgreSQL write that table out."""
    texts = (f"deliver a; deliver b crash@ack; damage ledger flip@{n}; audit; read; deliver c" for n in range(count))
    return [parse(text, origin="flipped", supply=SUPPLY) for text in texts]


def at_every_request(subject: str) -> list[Schedule]:
    """The request is lost, unanswered or late; its sender is killed; its server crashes. They come shuffled."""
    plan, schedules = Plan(subject, supply=SUPPLY, scenes=SCENES[subject]), []
    for name, scene in plan.scenes.items():
        for number, request in enumerate(requests_among(scene.points), 1):
            if subject == CLUSTER or request.server == "broker":
                faults = [*NETWORK, "kill", *["crash"] * (request.server in plan.durable)]
                schedules += [plan.harmed(scene, fault, f"r{number}", f"request: {name}") for fault in faults]
    return Random(0).sample(schedules, len(schedules))


def part(number: int, of: int) -> Iterator[History]:
    for subject in SCENES:
        planned = (possible := at_every_request(subject))[number - 1 :: of]
        title = f"{subject}, {len(planned):,} of {len(possible):,}"
        yield from tqdm(campaign.run(subject, planned), title, len(planned), mininterval=30)


if __name__ == "__main__":
    os.environ["PATH"] = services.search_path()
    judgements = []
    for history in part(*map(int, sys.argv[1:] or (1, 1))):
        judgements.append(judge(history))
        if judgements[-1].verdict != "pass":
            print(history.command, timeline.conclusion(history), sep="\n", flush=True)
    print(in_words(counts := tally(judgements)))
    sys.exit(counts["pass"] < counts.total())
