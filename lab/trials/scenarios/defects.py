"""A year of payments with two planted defects, and what each does to every record, known by construction.

The transformation forgets that a reversal is negative. The November file, whose dates are day first, is read month
first; it stops on the third, so every date still reads and no check can notice.
"""

import random
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import polars as pl

from lab.api import Store
from lab.feeds.contract import Contract
from lab.trials.scenarios.manifests import Manifests, Place, Question, changed

FEED = "payments"
HEADER = "id,account,kind,amount,day\n"
MISREAD, REPEATING, REPEATS = 11, 7, 3
DEFECTIVE_RULE = "pl.col('kind') == 'refund'"
RIGHT_RULE = "pl.col('kind') != 'sale'"


def contract(negative: str = RIGHT_RULE, date_order: str = "dmy") -> str:
    return f"""\
name = "{FEED}"
key = ["id"]
file = {{ date_order = "{date_order}" }}

[columns]
id = {{ type = "integer" }}
account = {{ type = "text" }}
kind = {{ type = "text", one_of = ["sale", "refund", "reversal"] }}
amount = {{ type = "integer" }}
day = {{ type = "date" }}

[totals]
by = ["account"]
period = {{ column = "day", every = "month" }}
sum = "amount"

[transform]
source = '''
def transform(records):
    return records.map("sign", amount=pl.when({negative}).then(-pl.col("amount")).otherwise("amount"))
'''
"""


class Payment(NamedTuple):
    place: Place
    id: int
    account: str
    kind: str
    amount: int
    month: int
    day: int

    def effect(self, *, defective: bool) -> tuple[tuple[str, str], int]:
        """The total that it goes into, and what it adds."""
        month = self.day if defective and self.month == MISREAD else self.month
        negative = self.kind == "refund" if defective else self.kind != "sale"
        return (self.account, f"2026-{month:02}"), -self.amount if negative else self.amount


def file_of(month: int) -> str:
    return f"2026-{month:02}.csv"


def payments(records: int, accounts: int, seed: int) -> list[Payment]:
    """Reversals occur in May and June, in every fifth account. November concerns only every third account."""
    draw, made = random.Random(seed).random, list[Payment]()
    for month in range(1, 13):
        for record in range(1, records // 12 + 1):
            account, luck = int(draw() * accounts), draw()
            account -= account % 3 * (month == MISREAD)
            kind = "refund" if luck > 0.9 else "sale"
            kind = "reversal" if luck < 0.2 and month in (5, 6) and account % 5 == 0 else kind
            amount, day = 1 + int(draw() * 50_000), 1 + int(draw() * (3 if month == MISREAD else 28))
            made.append(Payment((file_of(month), record), len(made) + 1, f"A{account:04}", kind, amount, month, day))
    return made


def deliver(store: Store, made: list[Payment], folder: Path) -> list[Path]:
    """Ingest a file a month, with both defects. July's ends by repeating the first records of June's."""
    months: defaultdict[int, list[Payment]] = defaultdict(list)
    for payment in made:
        months[payment.month].append(payment)
    months[REPEATING] += months[REPEATING - 1][:REPEATS]
    for month, rows in months.items():
        lines = (f"{p.id},{p.account},{p.kind},{p.amount},{p.day:02}/{p.month:02}/2026\n" for p in rows)
        (folder / file_of(month)).write_bytes((HEADER + "".join(lines)).encode())
        store.ingest(
            Contract.parse(contract(DEFECTIVE_RULE, "mdy" if month == MISREAD else "dmy")), folder / file_of(month)
        )
    return [folder / file_of(month) for month in months]


def plainly(made: Iterable[Payment]) -> bytes:
    """Each payment once, with a date that can be read only one way."""
    lines = (f"{p.id},{p.account},{p.kind},{p.amount},2026-{p.month:02}-{p.day:02}\n" for p in made)
    return (HEADER + "".join(lines)).encode()


def harmed(made: Iterable[Payment]) -> list[Payment]:
    return [p for p in made if p.effect(defective=True) != p.effect(defective=False)]


def errors(made: Iterable[Payment]) -> pl.DataFrame:
    """Each total whose sum or count the defects changed, and what must be added to put it right."""
    net: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    for payment in harmed(made):
        for sign, (total, amount) in ((-1, payment.effect(defective=True)), (1, payment.effect(defective=False))):
            net[total][0] += sign * amount
            net[total][1] += sign
    rows = [(*total, moved[0]) for total, moved in net.items() if any(moved)]
    return pl.DataFrame(rows, ["account", "period", "change"], orient="row").cast({"change": pl.Decimal(38, 0)})


def places(rows: pl.DataFrame | None) -> set[Place]:
    assert rows is not None
    return set(rows.select("file", "record").rows())


def questions(store: Store, made: list[Payment]) -> list[Question]:
    """About v1, the defective version, and v2, the corrected one. The true answers come from the payments alone."""
    old, new = (Manifests(store.view(FEED, version=name)) for name in ("v1", "v2"))
    misread = next(p for p in made if p.month == MISREAD)
    group = misread.effect(defective=True)[0]
    total, file = dict(zip(("account", "period"), group, strict=True)), misread.place[0]
    inside = {p.place for p in made if p.effect(defective=True)[0] == group}
    repeat = file_of(REPEATING), len(made) // 12 + 1
    names = dict(store.batches(FEED).select("batch", "file").rows())
    artifacts = dict(store.batches(FEED).select("artifact", "file").rows())

    def reached(record: int | None) -> set[tuple[object, ...]]:
        values = store.trace(file, record=record, version="v1", summary=True).results.filter(kind="total")["values"]
        return set(values.str.json_decode(pl.Struct(dict.fromkeys(total, pl.String))).struct.unnest().rows())

    def recomputed() -> set[tuple[object, ...]]:
        rows = dict(old.outputs([file]))[file].filter(_record=misread.place[1])
        return set(rows.select("account", pl.col("day").dt.strftime("%Y-%m")).rows())

    def original() -> Place:
        rows = store.trace(repeat[0], record=repeat[1], version="v1").records
        assert rows is not None
        return names[rows["original_batch"].item()], rows["original_record"].item()

    return [
        Question(
            "Which files are in this total?",
            {name for name, _ in inside},
            lambda: {artifacts[a] for a in store.explain(FEED, total, version="v1", summary=True).artifacts},
            lambda: old.files_of(total),
        ),
        Question(
            "Which totals did this file reach?",
            {p.effect(defective=True)[0] for p in made if p.month == MISREAD},
            lambda: reached(None),
            lambda: old.totals_of(file),
        ),
        Question(
            "Which records are in this total?",
            inside,
            lambda: places(store.explain(FEED, total, version="v1").records),
            lambda: old.records_of(total),
        ),
        Question("Which total did this record reach?", {group}, lambda: reached(misread.place[1]), recomputed),
        Question(
            "Which record does this one repeat?",
            (file_of(REPEATING - 1), 1),
            original,
            lambda: old.original_of(*repeat),
        ),
        Question(
            "Which records did the defects change?",
            {p.place for p in harmed(made)},
            lambda: places(store.diff(FEED, "v1", "v2").records),
            lambda: changed(old, new),
        ),
    ]
