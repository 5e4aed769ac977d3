"""A group of files is applied wholly or not at all, and stays once acknowledged. LAB_POINTS=150 tries each point."""

import os
from pathlib import Path

from lab.trials.faults import campaign, schedule

SUBJECT = f"{Path(__file__).with_name('grouped.py')}:Grouped"
SUPPLY = schedule.Supply(size=10)
FAULTS = ["power@ack", "kill@rename", "power@commit"]
FAULTS += [f"{fault}@{n}" for n in range(int(os.environ.get("LAB_POINTS", 0))) for fault in ("kill", "power")]


def test_an_interrupted_group_is_all_there_or_not_and_a_repeat_completes_it(watching):
    schedules = [schedule.parse(f"deliver a {fault}; read; deliver a; read", supply=SUPPLY) for fault in FAULTS]
    for fault, history in zip(FAULTS, campaign.run(SUBJECT, schedules), strict=True):
        interrupted, repeated = [entry.reading for entry in history.entries if entry.kind == "reading"][:2]
        whole = repeated.versions["v1"]
        assert {receipt[1] for receipt in whole.receipts} == {"0.csv", "1.csv", "2.csv"}, history.schedule
        if fault == "power@ack" or interrupted.versions:
            assert interrupted.versions["v1"] == whole, history.schedule
        assert sorted(interrupted.attempts or []) in ([], ["0.csv", "1.csv", "2.csv"]), history.schedule
