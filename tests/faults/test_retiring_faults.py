"""A batch retires earlier records, and a withdrawal brings them back, wholly or not at all.

The bench's own model knows only events, so these histories are held to the oracle. LAB_POINTS=60 tries every point.
"""

import os
import runpy
from pathlib import Path

import pytest

from lab.trials.faults import campaign, schedule, workload
from lab.trials.oracle import Oracle

SUBJECTS = Path(__file__).with_name("retiring.py")
SUPPLY = schedule.Supply(size=20)
FAULTS = ["kill@rename", "power@commit", "kill@ack"]
FAULTS += [f"{fault}@{n}" for n in range(int(os.environ.get("LAB_POINTS", 0))) for fault in ("kill", "tear")]
STEPS = (
    "deliver a; deliver contested {0}; read; deliver contested; read; withdraw contested {0}; read; withdraw contested"
)


def shown(oracle):
    totals = {}
    for event in oracle.events():
        totals[event["account"]] = totals.get(event["account"], 0) + event["amount"]
    return sorted((event["event_id"], event["account"], event["amount"]) for event in oracle.events()), totals


@pytest.mark.parametrize("mode", ["Changes", "Window"])
def test_an_interrupted_batch_retires_all_that_it_should_or_nothing(watching, mode):
    files = workload.deliveries(0, SUPPLY).files
    oracle = Oracle(runpy.run_path(str(SUBJECTS))[mode].toml + files[workload.CONTRACT].decode())
    oracle.deliver(files["a.csv"])
    before = shown(oracle)
    oracle.deliver(files["contested.csv"])
    after = shown(oracle)
    assert set(before[0]) - set(after[0]), "the second file retires nothing"

    schedules = [schedule.parse(STEPS.format(fault), supply=SUPPLY) for fault in FAULTS]
    for history in campaign.run(f"{SUBJECTS}:{mode}", schedules):
        assert any(entry.kind == "fault" for entry in history.entries), history.schedule
        outputs = [entry.reading.versions["v1"] for entry in history.entries if entry.kind == "reading"]
        interrupted, repeated, half_withdrawn, withdrawn = ((output.events, output.totals) for output in outputs)
        assert interrupted in (before, after) and half_withdrawn in (before, after), history.schedule
        assert (repeated, withdrawn) == (after, before), history.schedule
