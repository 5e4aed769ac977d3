"""The panels about deliveries: batches and decisions on them, expected arrivals, and rejected records."""

from collections.abc import Callable
from functools import partial

import ipywidgets as w
import polars as pl

from lab.evidence.console import chart, paging
from lab.evidence.console.panel import Panel, Session, Source
from lab.evidence.console.parts import Pages, Row, bar, button, field, heading, note, offer, table
from lab.pipeline.calendar import latest_contract
from lab.pipeline.results.outcome import Outcome
from lab.store.state import WAITING

LISTED = ("batch", "file", "status", "received_at", "records", "accepted", "duplicates", "invalid", "conflicts")
LATEST = 20


class Batches(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        guard = self.notice.guard
        self.chart, self.status = w.Image(), w.Dropdown()
        self.status.observe(guard(self._list), "value")
        self.listing, self.facts = Pages(self.notice, lambda row: self._inspect(row["batch"])), w.HTML()
        self.actor, self.reason = field("actor"), field("reason")
        self.actor.continuous_update = self.reason.continuous_update = True
        overlaps = [("overlapping records are…", None), ("duplicates", "duplicate"), ("new records", "new")]
        self.overlap = w.Dropdown(options=overlaps)
        self.release = button("Release", guard(self._release))
        self.discard = button("Discard", guard(lambda: self._decide(self.store.discard)))
        self.retry = button("Retry", guard(lambda: self._decide(self.store.retry)))
        self.form, self.history, self.batch = bar(), w.HTML(), ""
        self.children = (self.chart, self.status, self.listing, self.facts, self.form, self.notice, self.history)

    def load(self) -> None:
        self._batches = self.store.batches(self.feed).reverse()
        self.chart.value = chart.measurements(self.store.measurements(self.feed))
        counts = self._batches["status"].value_counts().sort("status").rows()
        offer(self.status, [("every status", ""), *((f"{status} ({count:,})", status) for status, count in counts)])
        self._list()
        self.facts.value, self.form.children, self.history.value = "", (), ""

    def _list(self) -> None:
        rows = self._batches.filter(status=self.status.value) if self.status.value else self._batches
        self.listing.show("Batches, newest first", rows.select(LISTED))

    def _inspect(self, batch: str) -> None:
        row, checks = self._batches.filter(batch=batch).row(0, named=True), self.store.checks(batch)
        attempts = self.store.attempts(self.feed).filter(batch=batch).drop("batch", "ended_at")
        self.batch, self.overlap.value = batch, None
        self.facts.value = (
            heading(f"{row['file']} is {row['status']}" + (", and was purged" if row["purged"] else ""))
            + note(f"Batch {batch}, {row['size_bytes']:,} bytes, SHA-256 {row['artifact']}")
            + table("Findings", checks.filter(pl.col("action") != "pass"))
        )
        self.history.value = (
            table("Checks passed", checks.filter(action="pass").drop("action", "message"))
            + table("Latest attempts", attempts.tail(LATEST))
            + table("Decisions", self.store.decisions(batch).drop("attempt", "contract").tail(LATEST))
        )
        actions = [self.release] if row["status"] == "held" else []
        if checks.filter(rule="overlap", action="hold").height:
            actions.insert(0, self.overlap)
        waiting = row["status"] in WAITING and not row["purged"]
        self.form.children = (self.actor, self.reason, *actions, self.discard, self.retry) if waiting else ()

    def _release(self) -> None:
        self._decide(partial(self.store.release, overlap=self.overlap.value))

    def _decide(self, decide: Callable[..., Outcome]) -> None:
        outcome = decide(self.batch, actor=self.actor.value, reason=self.reason.value)
        self.reason.value = ""  # each decision needs its own, which also makes a double click harmless
        self.load()
        self._inspect(self.batch)
        said = [f"{outcome.file} is now {outcome.status}: {outcome.accepted:,} records accepted.", *outcome.reasons]
        self.notice.value = note(said, "wary" if outcome.refused else "good")


class Arrivals(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.summary, self.days = w.HTML(), Pages(self.notice)
        self.children = (self.notice, self.summary, self.days)

    def load(self) -> None:
        context = self.store.context
        contract = latest_contract(context, context.ledger.refresh(), self.feed)
        if not (contract and contract.calendar):
            self.summary.value = note(f"The contract of {self.feed} has no [calendar], so nothing is expected.")
            self.days.clear()
            return
        self.summary.value = table("Now", self.store.due(contract))
        self.days.show("Expected days, newest first", self.store.arrivals(contract).drop("feed").reverse())


def in_brief(page: pl.DataFrame) -> pl.DataFrame:
    problems = [
        [message if value is None else f"{message}: {value}" for message, value in zip(*row, strict=True)]
        for row in page.select("message", "value").rows()
    ]
    return page.select("record", "line", problems=pl.Series(problems))


class Rejected(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.batch, self.kind = w.Dropdown(layout={"width": "28em"}), w.Dropdown(layout={"width": "22em"})
        self.batch.observe(self.notice.guard(self._open), "value")
        self.kind.observe(self.notice.guard(self._list), "value")
        self.listing, self.problems, self.source = Pages(self.notice, self._pick), w.HTML(), Source(self)
        self.children = (bar(self.batch, self.kind), self.notice, self.listing, self.problems, self.source)

    def load(self) -> None:
        rows = self.store.batches(self.feed).reverse().with_columns(failed=pl.col("invalid") + pl.col("conflicts"))
        rows = rows.filter((pl.col("failed") > 0) | (pl.col("status") == "rejected"), ~pl.col("purged"))
        named = rows.select("batch", "file", "status", "failed").rows()
        offer(self.batch, [(f"{file} ({status}, {n:,} failed) {batch}", batch) for batch, file, status, n in named])
        self._open()

    def _open(self) -> None:
        self._reset()
        if self.batch.value is None:
            self.kind.options = ()
            self.notice.value = note(f"No retained record of {self.feed} has a problem.")
            return
        self._batch = self.store.context.state.batches[self.batch.value]
        self._rejects = paging.Rejects(self.store.context, self._batch)
        kinds = [
            (f"{column or 'row'}: {rule} ({n:,})", (column, rule)) for column, rule, n in self._rejects.kinds.rows()
        ]
        offer(self.kind, [("every problem", ()), *kinds])
        self._list()

    def _reset(self) -> None:
        self.problems.value = ""
        self.source.clear()
        self.listing.clear()

    def _list(self) -> None:
        self._reset()
        numbers = self._rejects.numbers(self.kind.value)
        fetch = partial(self._rejects.page, numbers)
        self.listing.show("Failed records", fetch, len(numbers), in_brief)

    def _pick(self, row: Row) -> None:
        problems = pl.DataFrame({name: row[name] for name in ("column", "rule", "value", "message")})
        self.problems.value = table("Its problems", problems)
        self.source.clear()
        if row["record"] and (decision := self._batch.decision) and decision.reading:
            self.source.show(decision.reading, row["record"], row["line"])
