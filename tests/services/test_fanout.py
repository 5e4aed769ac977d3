import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lab import Contract, ContractError, Store
from lab.cli import main
from lab.pipeline.settling import versions

FEED = "adjustments"
TRANSFORM = """
[transform]
source = '''
def transform(records):
    return records.map("step", amount={})
'''
"""
DOUBLE = TRANSFORM.format('pl.col("amount") * 2')


def told(outcomes):
    return [vars(outcome) | {"commit": None} for outcome in outcomes]


def results(store):
    return [frame.rows() for frame in (store.records(FEED), store.receipts(FEED), store.totals(FEED))]


@pytest.fixture
def pair(services, tmp_path):
    return Store(services.location()), Store(tmp_path / "alone")


@pytest.mark.parametrize(
    "change", [str, lambda t: t + DOUBLE, lambda t: 'mode = "replace"\n' + t, lambda t: t.replace('"50%"', "0")]
)
def test_a_fanned_out_ingest_gives_what_one_process_does(client, pair, corpus, change):
    contract, paths = Contract.parse(change(corpus[0].read_text())), [*corpus[1], corpus[1][0]]
    spread, alone = pair
    assert told(spread.ingest_all(contract, paths, scheduler=client)) == told(alone.ingest_all(contract, paths))
    assert results(spread) == results(alone)
    assert spread.check().is_empty()


@pytest.mark.parametrize("reread", [False, True])
def test_a_fanned_out_replay_leaves_the_transformation_to_the_workers(client, pair, corpus, reread, monkeypatch):
    spread, alone = pair
    doubled = Contract.parse(corpus[0].read_text() + DOUBLE)
    for store in pair:
        store.ingest_all(*corpus)
    expected = alone.replay(doubled, "v2", reread=reread)
    with monkeypatch.context() as patch:
        patch.delattr(versions.Interpreter, "part")
        assert spread.replay(doubled, "v2", reread=reread, scheduler=client) == expected
    assert expected.current and results(spread) == results(alone)
    assert spread.check().is_empty()


def test_a_failing_step_is_reported_as_by_one_process_and_not_logged_by_dask(client, pair, corpus):
    spread, _ = pair
    spread.ingest_all(*corpus)
    broken = Contract.parse(corpus[0].read_text() + TRANSFORM.format('pl.col("unit").cast(pl.Int64)'))
    with pytest.raises(ContractError, match="cent"):
        spread.replay(broken, "v2", scheduler=client)
    assert "cent" not in str(client.get_worker_logs())
    assert all(attempt.outcome for attempt in spread.context.state.attempts.values())


def test_the_commands_take_a_schedulers_address(services, client, corpus, capsys):
    contract, paths = corpus
    where = ["--store", services.location("s3"), "--scheduler", client.scheduler.address, "--json"]
    assert main(["ingest", str(contract), *map(str, paths), *where]) == 0
    assert main(["replay", str(contract), "--version", "v2", *where]) == 0
    *ingested, replayed = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["file"] for line in ingested] == [path.name for path in paths]
    assert (replayed["accepted"], replayed["complete"]) == (sum(line["accepted"] for line in ingested), True)


def test_a_fault_campaign_over_dask_breaks_no_promise(services, client, kind):
    """The written schedules that need no file on a local disk. Faults at requests are in test_outages.py."""
    from lab.trials.faults import campaign
    from lab.trials.faults.checks import judge
    from lab.trials.faults.plans import WRITTEN
    from lab.trials.faults.schedule import Supply, parse

    local = ("@rename", "power", "quota", "damage", "telemetry")
    texts = [text for text in WRITTEN if not any(word in text for word in local)]
    texts += ["deliver a; deliver b kill@work; read; audit; deliver b", "submit a; dispatch; work kill@work; recover"]
    schedules = [parse(text, supply=Supply(size=30)) for text in texts]
    options, spread = {"location": services.location(kind, "{trial}")}, client.get_executor(pure=False).map
    histories = list(campaign.run("lab", schedules, options=options, map=spread))
    assert [(h.schedule, judge(h).why) for h in histories if judge(h).verdict != "pass"] == []
    assert {"kill", "race", "pause", "notification"} <= {family for h in histories for family in judge(h).families}


def test_the_campaign_command_spreads_over_a_scheduler(client, capsys):
    from distributed import get_task_stream

    options = ["--random", "2", "--every", "1000", "--scheduler", client.scheduler.address]
    with get_task_stream(client) as stream:
        assert main(["campaign", "sqlite", *options]) == 0
    assert " 0 broke a promise" in capsys.readouterr().out
    assert len(stream.data) > 2


def test_losing_the_scheduler_is_said_in_a_sentence_and_the_call_can_be_repeated(services, corpus):
    from distributed import LocalCluster

    contract, paths = corpus
    location = services.location("s3")
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=0, host="127.0.0.1", **quiet) as cluster:
        command = [Path(sys.executable).with_name("lab"), "ingest", contract, *paths, "--store", location]
        command += ["--scheduler", cluster.scheduler_address]
        environment = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
        child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        while child.poll() is None and len(cluster.scheduler.tasks) < 4:
            time.sleep(0.05)
    _, said = child.communicate()
    assert (child.returncode, len(said.splitlines())) == (2, 2), said
    assert "scheduler at tcp://127.0.0.1" in said and "Repeating the call is safe" in said
    store = Store(location)
    assert all(attempt.outcome for attempt in store.context.ledger.refresh().attempts.values())
    assert {outcome.status for outcome in store.ingest_all(contract, paths)} == {"applied"}
