"""Outages that only a cluster can have, as schedules. `{db COMMIT}` stands for an operation's last such request."""

import re

from lab.trials.faults import runner
from lab.trials.faults.schedule import Schedule, Supply, parse

LOADERS, CLUSTER, WITH_BROKER = (f"shipped/{name}.toml" for name in ("postgres", "cluster", "cluster-broker"))
SUPPLY = Supply(size=30)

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
