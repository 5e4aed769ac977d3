import itertools
from decimal import Decimal

import polars as pl
import pytest

from lab import Contract

HEADER = "id,account,amount,day"
CONTRACT = """
name = "{name}"
{key}
{top}
[columns]
id = {{ type = "text" }}
account = {{ type = "text"{account} }}
amount = {{ type = "decimal", scale = 2 }}
day = {{ type = "date" }}
[totals]
by = ["account"]
period = {{ column = "day", every = "{every}" }}
sum = "amount"
[policy]
{policy}
{more}
"""


class Desk:
    """Delivers rows written as `id,account,amount[,day]` to one feed."""

    def __init__(self, store, folder):
        self.store, self.folder, self.numbers = store, folder, itertools.count(1)
        self.declare()

    def declare(self, name="pay", key=True, top="", account="", every="month", policy="", more=""):
        key = 'key = ["id"]' if key else ""
        self.toml = CONTRACT.format(name=name, key=key, top=top, account=account, every=every, policy=policy, more=more)
        self.contract = Contract.parse(self.toml)
        return self.contract

    def save(self, *rows, name=None, header=HEADER, end="\n"):
        path = self.folder / (name or f"file-{next(self.numbers)}.csv")
        dated = (f"{row},2026-01-15" if row.count(",") == 2 else row for row in rows)
        path.write_bytes(end.join([header, *dated, ""]).encode())
        return path

    def send(self, *rows, **options):
        return self.store.ingest(self.contract, self.save(*rows), **options)

    def totals(self, **choice):
        sums = {}
        for row in self.store.totals("pay", **choice).iter_rows(named=True):
            sums[row["account"]] = sums.get(row["account"], Decimal(0)) + row["total"]
        return sums

    def origins(self, **choice):
        return self.store.receipts("pay", **choice).select("id", "file", "record").rows()


@pytest.fixture
def desk(store, tmp_path):
    return Desk(store, tmp_path)


@pytest.fixture
def who():
    return {"actor": "reviewer", "reason": "checked with the supplier"}


@pytest.fixture
def holds(location):
    """Whether any file of the store has some text, as it is or inside Parquet."""

    def search(text):
        files = (path.read_bytes() for path in location.rglob("*") if path.is_file())
        return any(text in str(pl.read_parquet(file).rows() if file[:4] == b"PAR1" else file) for file in files)

    return search


@pytest.fixture
def before_commit(monkeypatch):
    """Run a rival just before a store first tries to commit an entry of some kind, so that it loses that race."""

    def arrange(store, kind, rival):
        ledger, fired = store.context.ledger, []
        append = ledger.append

        def late(rows):
            if any(f'"type":"{kind}"' in body for _, _, body in rows) and not fired:
                fired.append(rival())
            return append(rows)

        monkeypatch.setattr(ledger, "append", late)
        return fired

    return arrange
