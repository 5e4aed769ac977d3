import pytest
from lab.notebooks.overview import overview

import lab
from lab.evidence.figures import png
from lab.pipeline.results.view import View
from lab.trials.audit import audit

COLUMNS = """
name = "f"
[columns]
who = { type = "text", required = false }
day = { type = "date" }
amount = { type = "decimal", scale = 2 }
"""
TOTALS = '[totals]\nby = ["who"]\nsum = "amount"\n'
MONTHLY = TOTALS + 'period = { column = "day", every = "month" }\n'
WHO = {"actor": "test", "reason": "test"}


@pytest.fixture
def store(tmp_path):
    return lab.Store(tmp_path / "store")


@pytest.fixture
def toml(tmp_path):
    (tmp_path / "f.toml").write_text(COLUMNS + MONTHLY)
    return tmp_path / "f.toml"


@pytest.fixture
def deliver(store, toml):
    def ingest(*rows):
        path = toml.with_name(f"{store.commit}.csv")
        path.write_text("\n".join(["who,day,amount", *rows]))
        return store.ingest(toml, path)

    return ingest


def test_an_audit_follows_releases_and_withdrawals(store, toml, deliver):
    deliver("a,2026-01-01,1")
    store.release(deliver("a,2026-01-01,1", "b,2026-01-01,2").batch, overlap="new", **WHO)
    store.withdraw(deliver("c,2026-01-01,3").batch, **WHO)
    assert deliver("d,2026-01-01,none").status == "rejected"
    assert repr(audit(store, toml)) == "pass: 3 events and 2 totals equal the oracle's"


def test_an_audit_of_a_replacement_feed_reads_the_latest_publication(store, toml, deliver):
    toml.write_text('mode = "replace"\nkey = ["day", "amount"]' + COLUMNS)
    deliver("a,2026-01-01,1")
    deliver("c,2026-01-01,1", "b,2026-01-01,2")
    assert repr(audit(store, toml)) == "pass: 2 events equal the oracle's"


def test_an_audit_fails_a_store_that_loses_a_record_and_does_not_quote_it(store, toml, deliver, monkeypatch):
    deliver("secret,2026-01-01,1", "b,2026-01-01,2")
    monkeypatch.setattr(View, "records", lambda view, whole=View.records: whole(view)[1:])
    assert audit(store, toml).verdict == "fail"
    assert "secret" not in str(audit(store, toml).observation)
    assert "secret" in str(audit(store, toml, private=False).observation)


def test_what_the_oracle_cannot_account_for_is_unknown(store, toml, deliver):
    assert repr(audit(store, toml)) == "unknown: No batch has been applied."
    first = deliver("a,2026-01-01,1", "b,2026-01-01,1")
    assert "unknown: The feed has more than" in repr(audit(store, toml, max_records=1))
    assert deliver("a,1st March 2026,1").status == "applied"
    assert repr(audit(store, toml)) == "unknown: The oracle does not know how a value of day is spelt."
    toml.write_text(COLUMNS + MONTHLY + '[file]\ndate_order = "dmy"')
    assert "another contract" in repr(audit(store, toml))
    store.purge("f", batches=[first.batch], **WHO)
    assert "purged" in repr(audit(store, toml))


@pytest.mark.parametrize(
    ("totals", "title"),
    [
        ("", "3 of 3 records were accepted"),
        (TOTALS, "3 records make 2 totals"),
        (MONTHLY, "3 records make 3 totals"),
        (MONTHLY.replace('["who"]', "[]"), "3 records make 2 totals"),
    ],
)
def test_any_feed_can_be_plotted_whatever_its_text(store, toml, deliver, totals, title):
    toml.write_text(COLUMNS + totals)
    deliver(r"$\nope$,2026-01-01,1", r"$\nope$,2026-03-01,2", ",2026-01-01,3")
    figure = overview(store.batches("f"), store.totals("f") if totals else None, lab.Contract.load(toml))
    assert figure.get_suptitle() == title
    assert png(figure).startswith(b"\x89PNG")
