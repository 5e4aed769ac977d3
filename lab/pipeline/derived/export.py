"""One export after its capture: review, sending, the recipient's answer, and what went into it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from lab import thresholds
from lab.errors import NotFound, Refused
from lab.lineage.versions import period_label
from lab.pipeline.context import Context
from lab.pipeline.derived import send
from lab.pipeline.derived.in_sql import opened
from lab.pipeline.derived.inputs import outdated
from lab.pipeline.display import COUNT, FLAG, TEXT, TIME, table
from lab.pipeline.intake.receive import require_file
from lab.pipeline.results.selection import among
from lab.pipeline.results.tables import of_checks
from lab.pipeline.results.view import View
from lab.pipeline.settling.withdraw import Authority
from lab.store import segments
from lab.store.entries import AnyEntry, Calculated, Exported, ExportEvent
from lab.store.findings import Check
from lab.store.ledger import BEHIND
from lab.store.state import State
from lab.wording import counted

UNSENT = ("held", "prepared", "discarded")


def status_of(state: State, entry: Exported) -> str:
    """`sending` means that a send began and was not seen to end. A resend does not undo an answer."""
    status = "prepared"
    for _, step in state.export_events.get(entry.id, ()):
        if step.event != "released" and (status != "acknowledged" or step.event == "disputed"):
            status = step.event
    return "held" if status == "prepared" and holds_of(state, entry) else status


def holds_of(state: State, entry: Exported) -> list[str]:
    """The failed checks, and the corrections of its inputs, that no release has covered. They stop it being sent."""
    releases = [commit.number for commit, step in state.export_events.get(entry.id, ()) if step.event == "released"]
    return [*([] if releases else failures(entry.checks)), *outdated(state, entry, after=max(releases, default=0))]


def caveats_of(state: State, entry: Exported) -> list[str]:
    gaps = [check.message for check in entry.checks if check.rule in ("complete", "formula") and check.message]
    return [*gaps, *outdated(state, entry), *entry.notes]


def failures(checks: Iterable[Check]) -> list[str]:
    return [check.message for check in checks if check.action in ("hold", "reject")]


class Export:
    """Captured once. Later deliveries and corrections leave its bytes as they are; only a purge removes them."""

    def __init__(self, context: Context, entry: Exported) -> None:
        self._context, self._entry = context, entry
        self.id, self.pinned, self.inputs = entry.id, entry.pinned, entry.inputs
        self.source, self.control, self.measurements = entry.source, entry.control, entry.measurements

    @property
    def status(self) -> str:
        return status_of(self._context.ledger.refresh(), self._entry)

    @property
    def purged(self) -> bool:
        return self.id in self._context.ledger.refresh().purged

    @property
    def reasons(self) -> list[str]:
        """Why it is held, or disputed."""
        if self.status == "disputed":
            answers = (step for _, step in self._context.state.export_events[self.id] if step.checks)
            return failures([*answers][-1].checks)
        return holds_of(self._context.state, self._entry) if self.status == "held" else []

    @property
    def caveats(self) -> list[str]:
        """What it lacked when it was captured, and what has been corrected since."""
        ledger = self._context.ledger
        return [*([BEHIND] if ledger.behind() else []), *caveats_of(ledger.refresh(), self._entry)]

    @property
    def data(self) -> bytes:
        """Exactly the data file that every send of this export places."""
        return self._context.files.read(self._file("data"))

    @property
    def files(self) -> dict[str, bytes]:
        """The data file and its control file, by name, in the order in which they are placed."""
        return {name: self._context.files.read(file) for name, file in self._placed().items()}

    @property
    def path(self) -> Path:
        """The data file, checked. A copy from a remote store lasts for as long as this path is referred to."""
        return self._context.files.path(self._file("data"))

    @property
    def where(self) -> dict[str, str]:
        return msgspec.json.decode(self._context.files.read(self._file("where")), type=dict[str, str])

    @property
    def evidence(self) -> list[bytes]:
        """What the recipient sent back, oldest first, as it was handed in."""
        self._file("data")
        steps = self._context.state.export_events.get(self.id, ())
        return [self._context.files.read(step.evidence) for _, step in steps if step.evidence]

    def checks(self) -> pl.DataFrame:
        return of_checks(self._entry.checks)

    def history(self) -> pl.DataFrame:
        state = self._context.ledger.refresh()
        made = state.derived_in[self.id]
        held = "; ".join(failures(self._entry.checks)) or None
        rows = [{"commit": made.number, "at": made.at, "event": "held" if held else "prepared", "detail": held}]
        for commit, step in state.export_events.get(self.id, ()):
            agreed = f"{', '.join(dict.fromkeys(check.rule for check in step.checks))} as sent"
            detail = ("; ".join(failures(step.checks)) or agreed) if step.checks else step.reason
            rows.append(msgspec.structs.asdict(step) | {"commit": commit.number, "at": commit.at, "detail": detail})
        return table(rows, commit=COUNT, at=TIME, event=TEXT, actor=TEXT, detail=TEXT, folder=TEXT, evidence=TEXT)

    def release(self, *, actor: str, reason: str) -> "Export":
        """Allow an export to be sent in spite of its checks, and of the corrections made so far."""
        Authority(actor, reason)
        return self._record(ExportEvent(export=self.id, event="released", actor=actor, reason=reason))

    def discard(self, *, actor: str, reason: str) -> "Export":
        """Close an export that never left. Its bytes and checks stay."""
        Authority(actor, reason)
        return self._record(ExportEvent(export=self.id, event="discarded", actor=actor, reason=reason))

    def send(self, folder: str | Path) -> "Export":
        """Place the data file, then its control file. Calling again is a resend: the same bytes and identity."""
        folder = Path(folder).absolute()
        files = {name: self._context.files.path(file) for name, file in self._placed().items()}
        send.require_free(folder, files)
        # The intent comes first, so that no byte can leave without the ledger knowing that it may have.
        step = ExportEvent(export=self.id, event="sending", folder=str(folder))
        self._record(step)
        send.place(folder, files)
        self._context.ledger.record(msgspec.structs.replace(step, event="transmitted"))
        return self

    def acknowledge(
        self,
        evidence: bytes | str | Path,
        *,
        sha256: str | None = None,
        records: int | None = None,
        total: str | None = None,
    ) -> "Export":
        """Retain the recipient's answer (its bytes, or a path). If it differs from what left, this is `disputed`."""
        if not isinstance(evidence, bytes):
            with require_file(Path(evidence)).open("rb") as file:
                evidence = file.read(send.MAX_EVIDENCE_BYTES + 1)
        checks = tuple(send.compare(evidence, {"sha256": sha256, "records": records, "total": total}, self.control))

        def keep() -> Export:
            self._file("data")
            step = ExportEvent(export=self.id, event="disputed" if failures(checks) else "acknowledged", checks=checks)
            return self._record(msgspec.structs.replace(step, evidence=self._context.files.put(evidence)))

        return self._context.storage.persist(keep)

    def reached(self, feed: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
        """Each `record` of a batch that went into this file, with the file's `row` (from 1) that it went into."""
        none = pl.DataFrame(schema={"_record": pl.Int64, "_row": pl.Int64})
        rows = pl.concat([none, *self.trail(feed, batch, records)])
        return rows.select(record="_record", row="_row").unique().sort("record", "row")

    def trail(self, feed: str, batch: str, records: Sequence[int] | pl.Series | None) -> Iterator[pl.DataFrame]:
        """The same as `_record` and `_row`, a piece at a time. A pair may come more than once."""
        context, entry = self._context, self._entry
        numbers = None if records is None else pl.Series(records, dtype=pl.Int64)
        origin = segments.scan(context.files, self._file("origin")).with_row_index("_row", offset=1)
        origin = origin.cast({"_row": pl.Int64})
        for name, used in entry.inputs.items():
            if used.feed != feed or batch not in used.batches:
                continue
            pieces: Iterable[pl.DataFrame]
            if isinstance(calculated := context.state.derived.get(entry.source), Calculated):
                ends = opened(context, calculated).reached(name, batch, records)
                ends = ends.filter(outcome="emitted", step=entry.output).rename({"record": "_record"})
                pieces = [ends.join(origin.collect(), on="row")]
            elif entry.kind == "records":
                pieces = origin.filter(_batch=batch).collect_batches(chunk_size=thresholds.TRACED_RECORDS)
            else:
                view = View.of(context, context.ledger.as_of(self.pinned), feed, used.version, used.publication)
                pieces = with_groups(view.only({batch}), numbers, origin.collect())
            yield from (rows.filter(among(numbers)).select("_record", "_row") for rows in pieces)

    def __repr__(self) -> str:
        total = f", total {self.control.total}" if self.control.total else ""
        origin = f"from the {self._entry.kind} of {self.source} as of commit {self.pinned}"
        heading = f"{self.id} is {self.status}: {counted(self.control.records or 0, 'row')}{total}, {origin}"
        return "\n".join(dict.fromkeys([heading, *self.reasons, *self.caveats]))

    def _placed(self) -> dict[str, str]:
        return {str(self.control.file): self._file("data"), f"{self.id}.control.json": self._entry.retained["control"]}

    def _file(self, key: str) -> str:
        if self.purged:
            raise Refused(
                f"{self.id} was purged with its records. Its SHA-256, {self.control.sha256}, and history stay."
            )
        return self._entry.payloads[key]

    def _record(self, step: ExportEvent) -> "Export":
        verb = {"sending": "sent", "disputed": "acknowledged"}.get(step.event, step.event)

        def decide(state: State) -> list[AnyEntry]:
            status = status_of(state, self._entry)
            holds = [] if status == "discarded" else holds_of(state, self._entry)
            is_allowed = {
                "released": status != "discarded",
                "discarded": status in UNSENT,
                "sent": status != "discarded" and not holds,
                "acknowledged": status not in UNSENT,
            }
            if not is_allowed[verb]:
                why = f" ({'; '.join(holds)})" if holds else ""
                advice = " Export it anew, or see `lab release-export`." if why and verb == "sent" else ""
                raise Refused(
                    f"export {self.id} is {status}{why}, so it cannot be {verb}. Nothing was changed.{advice}"
                )
            is_done = status == "discarded" or (verb == "released" and not holds)
            return [] if is_done else [step]

        self._context.ledger.commit(decide)
        return self


def with_groups(view: View, numbers: pl.Series | None, groups: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """A view's records, each joined to the group that it is totalled in."""
    keys = [name for name in groups.columns if name not in ("_row", "records")]
    for rows in (frame.collect() for part in view.retained for frame in view.scan(part, {}, numbers)):
        if view.contract.totals and (period := view.contract.totals.period):
            label = period_label(period.column, rows.schema[period.column], period.every, view.contract.timezone)
            rows = rows.with_columns(period=label)
        yield rows.join(groups, on=keys, nulls_equal=True) if keys else rows.join(groups, how="cross")


def find(context: Context, name: str) -> Export:
    entry = context.ledger.as_of(None).derived.get(name)
    if not isinstance(entry, Exported):
        raise NotFound(f"no export is called {name}; `lab exports` lists them", export=name)
    return Export(context, entry)


def listing(state: State) -> pl.DataFrame:
    rows = [
        msgspec.structs.asdict(entry)
        | msgspec.structs.asdict(entry.control)
        | {"export": entry.id, "status": status_of(state, entry), "prepared_at": commit.at}
        | {"purged": entry.id in state.purged, "caveats": " ".join(caveats_of(state, entry)) or None}
        for commit, entry in state.log(Exported)
    ]
    source = {"kind": TEXT, "source": TEXT, "pinned": COUNT}
    control = {"records": COUNT, "total": TEXT, "sequence": COUNT, "file": TEXT, "sha256": TEXT}
    return table(rows, export=TEXT, status=TEXT, **source, **control, prepared_at=TIME, purged=FLAG, caveats=TEXT)


def reached(context: Context, entry: Exported, feed: str, batch: str, records: pl.Series | None) -> pl.DataFrame:
    """The first `row` of an export that some records of a batch, or all, went into, and how many `records` did.

    There is no row if none did. Where a purge has removed the trail, both are missing.
    """
    found = pl.DataFrame(schema={"row": COUNT, "records": COUNT})
    if context.state.purged & {entry.id, batch}:
        return found if entry.kind == "records" and batch not in entry.batches else found.clear(1)
    seen, firsts = np.zeros(0, bool), []
    for rows in Export(context, entry).trail(feed, batch, records):
        if rows.height:
            numbers = rows["_record"].to_numpy()
            seen = np.pad(seen, (0, max(0, numbers.max() + 1 - len(seen))))
            seen[numbers] = True
            firsts.append(rows["_row"].to_numpy().min())
    return pl.DataFrame([(int(min(firsts)), int(seen.sum()))], found.schema, orient="row") if firsts else found
