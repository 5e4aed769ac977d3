"""The screens about deliveries: what waits, batches, expected arrivals, and rejected records."""

from contextlib import suppress
from functools import partial

import ipywidgets as w
import polars as pl

from lab import Batch, NotFound
from lab.evidence.console import chart, deciding, finding, trail
from lab.evidence.console.parts import Row, heading, note, plain, title
from lab.evidence.console.screen import Parts, Screen, zone_of
from lab.wording import counted

LISTED = ["batch", "file", "status", "received_at", "records", "accepted", "duplicates", "invalid", "conflicts"]
RELATIVES = {"copy_of": "is a copy of", "supersedes": "supersedes", "superseded_by": "is superseded by"}
MODES = {
    "events": "Its batches add up.",
    "replace": "Each batch replaces all the records before it.",
    "changes": "Each batch replaces the earlier records that have its keys.",
    "window": "Each batch replaces the earlier records from its first date to its last.",
}
GAPS_NAMED = 5


def waiting(screen: Screen) -> Parts:
    """Across all feeds, each row with its times in its own feed's zone."""
    store = screen.store
    zone = {feed: zone_of(store, feed) for feed in store.feeds()}
    undecided = [
        {"feed": each.feed.name, "file": each.received.file, "status": each.status, "batch": each.id}
        | {"received_at": plain(each.received_at, zone[each.feed.name])}
        | {"why": ", ".join(dict.fromkeys(c.rule for c in each.checks if c.action in ("hold", "reject")))}
        for each in reversed(store.waiting())
    ]
    late = []
    with suppress(NotFound):  # no feed has a calendar
        for row in store.due().filter((pl.col("status") != "ok") | (pl.col("missed") > 0)).to_dicts():
            feed, status = row["feed"], "gaps" if row["status"] == "ok" else row["status"]
            gaps = store.arrivals(feed).filter(pl.col("applied_at").is_null(), pl.col("status") != "not due")
            owed = {"expected": row["expected"], "due_at": plain(row["due_at"], zone[feed])}
            missed = {"days_missed": row["missed"], "latest": ", ".join(map(plain, gaps["expected"].tail(GAPS_NAMED)))}
            late.append({"feed": feed, "status": status} | owed | missed)
    exports = store.exports().filter(pl.col("status").is_in(["held", "disputed"]))
    exports = exports.select("export", "status", "source", "records", "total")
    behind = store.calculations().filter("behind").select("calculation", "caveats")

    go_to = screen.go_to
    tables = [
        ("Batches that wait", pl.DataFrame(undecided), lambda row: go_to(batch, row["batch"], feed=row["feed"])),
        ("Feeds that are late or have gaps", pl.DataFrame(late), lambda row: go_to(arrivals, feed=row["feed"])),
        ("Exports that wait", exports, lambda row: go_to(trail.export, row["export"])),
        ("Calculations that are behind", behind, lambda row: go_to(trail.calculation, row["calculation"])),
    ]
    yield title("What waits, and what is late") + screen.clock()
    yield from (screen.pages(name, rows, pick) for name, rows, pick in tables if rows.height)
    if not any(rows.height for _, rows, _ in tables):
        yield note("Nothing waits, and nothing is late." if zone else "This store has had no delivery yet.", "good")


def batches(screen: Screen) -> Parts:
    store, contract = screen.store, screen.store.latest_contract(screen.feed)
    mode = contract.mode if contract else "events"
    rows = (
        store.batches(screen.feed).reverse().select(*LISTED, *(["replaced"] if mode in ("changes", "window") else []))
    )
    yield title(f"Batches of {screen.feed}") + note(f"Mode: {mode}. {MODES[mode]}")
    yield from finding.by_status(screen, "Newest first", rows, lambda row: screen.go_to(batch, row["batch"]))
    yield heading("Measurements") + note(chart.KEY)
    charts = partial(chart.measurements, store.measurements(screen.feed), screen.zone)
    yield screen.kept(("charts", store.commit), lambda: screen.bar(*(w.Image(value=png) for png in charts())))


def batch(screen: Screen, id: str) -> Parts:
    store, found = screen.store, screen.store.batch(id)
    row, checks = store.batches(screen.feed).filter(batch=id).row(0, named=True), store.checks(id)
    yield title(f"{row['file']} is {row['status']}" + (", and was purged" if row["purged"] else ""))
    yield note(f"Batch {id} of {screen.feed}, received {plain(row['received_at'], screen.zone)}")
    yield note(checks.filter(pl.col("action") != "pass")["message"].to_list(), "wary")
    if found.waiting:
        previews = screen.kept(("previews", store.commit), partial(store.preview, id))
        yield from deciding.about_batch(screen, found, previews)
        if row["supersedes"] or found.feed.published() or "supersedes" in previews[0].options:
            yield screen.link("The records that differ from the earlier file's.", differing_records, id)
    for relation, words in RELATIVES.items():
        if row[relation]:
            words = "would supersede" if relation == "supersedes" and found.waiting else words
            yield screen.link(f"It {words} {store.batch(row[relation]).label}.", batch, row[relation])
    if (row["invalid"] or row["conflicts"] or row["status"] == "rejected") and not row["purged"]:
        yield from failed_records(screen, found)
    yield screen.pages("Decisions", store.decisions(id).drop("attempt", "contract").reverse())
    yield screen.pages("Checks", checks.drop("message").sort(pl.col("action") == "pass", maintain_order=True))
    yield screen.pages("Attempts", store.attempts(screen.feed).filter(batch=id).drop("batch", "ended_at").reverse())
    yield note(f"{counted(row['size_bytes'], 'byte')}, SHA-256 {row['artifact']}")


def differing_records(screen: Screen, id: str) -> Parts:
    changes = screen.store.diff(screen.feed, id)
    assert changes.records is not None
    yield title("Records that differ") + note([f"Old: {changes.old}", f"New: {changes.new}", *changes.caveats])
    yield screen.pages("Records", trail.readable(changes.records.drop("artifact", "attempt", "batch"), screen.zone))


def arrivals(screen: Screen) -> Parts:
    store, contract = screen.store, screen.store.latest_contract(screen.feed)
    yield title(f"Arrivals of {screen.feed}")
    if not (contract and contract.calendar):
        yield note("Its contract has no [calendar], so nothing is expected.")
        return
    yield screen.clock()
    yield screen.pages("Now", store.due(contract).drop("feed"))
    days = store.arrivals(contract).select("expected", "status", "file", "received_at", "due_at", "assumed", "batch")
    yield from finding.by_status(screen, "Expected days", days.reverse())


def rejected(screen: Screen) -> Parts:
    rows = screen.store.batches(screen.feed).reverse().with_columns(failed=pl.col("invalid") + pl.col("conflicts"))
    rows = rows.filter((pl.col("failed") > 0) | (pl.col("status") == "rejected"), ~pl.col("purged"))
    yield title(f"Rejected records of {screen.feed}")
    if rows.is_empty():
        yield note("No retained record has a problem.")
        return
    named = rows.select("batch", "file", "status", "failed").rows()
    chosen = screen.menu("batch", [(f"{file} ({status}, {n:,} failed) {id}", id) for id, file, status, n in named])
    yield screen.bar(chosen)
    yield from failed_records(screen, screen.store.batch(chosen.value))


def failed_records(screen: Screen, found: Batch) -> Parts:
    """A row for each, with all its problems. Those of the file as a whole come first. Only a page is held in full."""
    problems = screen.store.scan_problems(found.id).with_columns(
        _record=pl.col("record").fill_null(0), _kind=pl.format("{}: {}", pl.col("column").fill_null("row"), "rule")
    )
    kinds = problems.group_by("_kind").len().sort("len", "_kind", descending=True).collect(engine="streaming")
    kind = screen.menu("problem", [("every problem", ""), *((f"{name} ({n:,})", name) for name, n in kinds.rows())])
    chosen = problems.filter(_kind=kind.value) if kind.value else problems
    numbers = chosen.select("_record").collect(engine="streaming").to_series().sort().unique(maintain_order=True)

    def fetch(offset: int, limit: int) -> pl.DataFrame:
        rows = problems.filter(pl.col("_record").is_in(numbers.slice(offset, limit).implode()))
        by_record = rows.collect(engine="streaming").sort("_record", maintain_order=True)
        return by_record.group_by("record", maintain_order=True).agg(
            pl.col("line").first(),
            problems=pl.concat_str("message", "value", separator=": ", ignore_nulls=True),
            _problems=pl.struct("value", "message"),
        )

    def pick(row: Row) -> None:
        reading = found.judged.id if found.judged else None
        screen.go_to(trail.source, found.id, reading, row["record"], row["line"], row["_problems"])

    yield screen.bar(kind)
    yield screen.pages("Failed records", fetch, pick, count=len(numbers), hidden=["_problems"])
