import gc
import io
import json
import logging

import polars as pl
import pytest

from lab.errors import LabError, Refused
from lab.lineage import COMPLETE, FAST, LineageSink, LogSink, Options, ParquetSink, source

FRAME = pl.select(id=pl.int_range(2000)).with_columns(group=pl.col("id") % 7)


def grouped(frame=FRAME):
    return source("in", frame, key="id").filter("even", pl.col("id") % 2 == 0).aggregate("sum", "group", n=pl.len())


def sampled_ids(frame, options):
    return set(frame["id"].gather(grouped(frame).run(options).records()["item"]))


def test_deterministic_sampling_follows_the_key_wherever_the_row_stands():
    chosen = sampled_ids(FRAME, Options(sample_every=10))
    assert 150 < len(chosen) < 250
    assert sampled_ids(FRAME.reverse(), Options(sample_every=10)) == chosen


def test_random_sampling_differs_between_runs_unless_seeded():
    options = Options(sample_every=10, sampling="random")
    assert sampled_ids(FRAME, options) != sampled_ids(FRAME, options)
    assert sampled_ids(FRAME, options.but(seed=1)) == sampled_ids(FRAME, options.but(seed=1))


def test_sampling_leaves_results_counts_and_contributors_whole():
    fast, complete = grouped().run(FAST), grouped().run(COMPLETE)
    assert 0 < fast.records().height < 60 and fast.records()["terminal"].all()
    assert complete.records().height == 3000
    assert fast.result.equals(complete.result) and fast.health().equals(complete.health())
    assert fast.contributors("sum", 3).equals(complete.contributors("sum", 3))


def test_snapshots_show_a_row_before_and_after_each_step():
    stream = source("in", pl.DataFrame({"n": [1, 2]})).map("double", n=pl.col("n") * 2).filter("big", pl.col("n") > 2)
    assert stream.run(COMPLETE).records().select("item", "step", "before", "after").rows() == [
        (0, "double", '{"n":1}', '{"n":2}'),
        (0, "big", '{"n":2}', None),
        (1, "double", '{"n":2}', '{"n":4}'),
        (1, "big", '{"n":4}', '{"n":4}'),
        (1, "result", '{"n":4}', '{"n":4}'),
    ]


def everything_written(folder, caplog, **options):
    """Raw bytes and decoded cells of every file, and the log, after a run that copies, quotes and groups a secret."""

    def check(row):
        if row["n"] == 2:
            raise ValueError(f"bad card {row['card']}")
        return {"echo": row["card"]}

    people = source("people", pl.DataFrame({"card": ["zq-1", "zq-2", "zq-3"], "n": [1, 2, 3], "town": ["Ulm"] * 3}))
    cards = source("cards", pl.DataFrame({"card": ["zq-1", "zq-3"]})).map("twin", n=pl.col("card").str.len_chars())
    stream = (
        people.map("copy", shout=pl.col("card").str.to_uppercase())
        .apply("check", check, returns={"echo": pl.String}, on_error="dead_letter")
        .join("match", cards, "card")
        .aggregate("each", "shout", seen=pl.col("echo").first())
    )
    sinks = [ParquetSink(folder), LogSink()]
    with caplog.at_level(logging.DEBUG, "lab.lineage"):
        found = stream.run(Options(cap=0, spill_to=str(folder), sinks=sinks, **options))
    found.draw().save(folder / "flow.svg")
    assert list(folder.glob("lineage-*/*")) and found.result.height == 2 and caplog.text
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    cells = [json.dumps(pl.read_parquet(io.BytesIO(raw)).rows()).encode() for raw in files if raw.startswith(b"PAR1")]
    return b"".join([*files, *cells, caplog.text.encode()]).lower()


@pytest.mark.parametrize(
    ("options", "secret_shown", "rest_shown"),
    [
        ({}, False, False),
        ({"snapshots": True}, True, True),
        ({"snapshots": True, "redact": ["card"]}, False, True),
        ({"snapshots": True, "redact": True}, False, False),
    ],
)
def test_no_written_byte_holds_a_redacted_value(tmp_path, caplog, options, secret_shown, rest_shown):
    written = everything_written(tmp_path, caplog, **options)
    assert any(secret in written for secret in (b"zq-1", b"zq-2", b"zq-3")) == secret_shown
    assert (b'"ulm' in written) == rest_shown


def test_a_misspelt_redaction_writes_nothing(tmp_path):
    with pytest.raises(LabError, match="redact names ID"):
        grouped().run(COMPLETE.but(redact=["ID"], sinks=[ParquetSink(tmp_path)]))
    assert list(tmp_path.iterdir()) == []


def test_past_the_cap_strict_refuses_and_warn_goes_on():
    with pytest.raises(Refused, match="the cap is 100"):
        grouped().run(Options(cap=100, overflow="strict"))
    with pytest.warns(RuntimeWarning, match="the cap is 100"):
        assert grouped().run(Options(cap=100, overflow="warn")).result.height == 7


def test_past_the_cap_degrade_spills_gives_the_same_answers_and_cleans_up(tmp_path):
    spilled, held = grouped().run(Options(cap=2500, spill_to=str(tmp_path))), grouped().run()
    assert len(list(tmp_path.glob("*/*"))) == 1
    assert spilled.records().equals(held.records())
    assert spilled.reached("in").equals(held.reached("in"))
    del spilled
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_a_user_s_sink_gets_each_item_in_one_piece_and_then_the_report(monkeypatch):
    class Mine(LineageSink):
        def items(self, run_id, records):
            calls.append(records["item"].n_unique())

        def report(self, run_id, health):
            calls.append(health["filtered_out"].sum())

    calls = []
    monkeypatch.setattr("lab.lineage.records.ITEMS_PER_PIECE", 900)
    grouped().run(Options(sinks=[Mine()]))
    assert calls == [900, 900, 200, 1000]
