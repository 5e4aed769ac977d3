"""The screens about deliveries: what waits, batches and decisions on them, expected arrivals, and rejected records."""

from collections.abc import Callable
from functools import partial

import ipywidgets as w
import polars as pl

from lab import Batch, Outcome
from lab.errors import LabError, NotFound, StoreError
from lab.evidence.console import chart, finding, trail
from lab.evidence.console.parts import Row, bar, heading, note, plain, title
from lab.evidence.console.screen import Parts, Screen, zone_of

LISTED = ("batch", "file", "status", "received_at", "records", "accepted", "duplicates", "invalid", "conflicts")
RELATIVES = {"copy_of": "is a copy of", "supersedes": "supersedes", "superseded_by": "is superseded by"}
OVERLAPS = [("overlapping records are…", None), ("duplicates", "duplicate"), ("new records", "new")]
LATEST = 20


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
    try:
        due = store.due().filter(pl.col("status") != "ok")
        due = due.select("feed", "status", "expected", "due_at", "late_hours", days_missed="missed")
        late = [row | {"due_at": plain(row["due_at"], zone[row["feed"]])} for row in due.to_dicts()]
    except NotFound:  # no feed has a calendar
        late = []
    exports = store.exports().filter(pl.col("status").is_in(["held", "disputed"]))

    def open_batch(row: Row) -> None:
        screen.go_to(batch, row["batch"], feed=row["feed"])

    yield title("What waits, and what is late")
    if not (undecided or late or exports.height):
        yield note("Nothing waits, and nothing is late." if zone else "This store has had no delivery yet.", "good")
    if undecided:
        yield screen.pages("Batches that wait", pl.DataFrame(undecided), open_batch, hidden=["batch"])
    if late:
        rows = pl.DataFrame(late, infer_schema_length=None)
        yield screen.pages("Feeds that are late", rows, lambda row: screen.go_to(arrivals, feed=row["feed"]))
    if exports.height:
        rows = exports.select("export", "status", "source", "records", "total")
        yield screen.pages("Exports that wait", rows, lambda row: screen.go_to(trail.export, row["export"]))


def batches(screen: Screen) -> Parts:
    rows = screen.store.batches(screen.feed).reverse().select(LISTED)
    counts = rows["status"].value_counts().sort("status").rows()
    status = screen.menu("status", [("every status", ""), *((f"{name} ({n:,})", name) for name, n in counts)])
    yield title(f"Batches of {screen.feed}")
    yield screen.controls(status, screen.box("file"))
    rows = finding.matches(rows.filter(status=status.value) if status.value else rows, screen.typed(["file"]))
    yield screen.pages("Newest first", rows, lambda row: screen.go_to(batch, row["batch"]))
    yield heading("Measurements") + note(chart.KEY)
    charts = partial(chart.measurements, screen.store.measurements(screen.feed), screen.zone)
    yield screen.kept(("charts", screen.store.commit), lambda: bar(*(w.Image(value=png) for png in charts())))


def batch(screen: Screen, id: str) -> Parts:
    store = screen.store
    row, checks = store.batches(screen.feed).filter(batch=id).row(0, named=True), store.checks(id)
    found = store.batch(id)
    yield title(f"{row['file']} is {row['status']}" + (", and was purged" if row["purged"] else ""))
    yield note(f"Batch {id} of {screen.feed}, received {plain(row['received_at'], screen.zone)}")
    yield screen.table("Findings", checks.filter(pl.col("action") != "pass"))
    if found.waiting:
        yield decision(screen, found)
    for relation, words in RELATIVES.items():
        if other := row[relation] and store.batch(row[relation]):
            words = "would supersede" if relation == "supersedes" and found.waiting else words
            link = screen.notice.button("Open", partial(screen.go_to, batch, other.id))
            yield w.HBox([link, w.HTML(note(f"It {words} {other.label}.", "plain"))]).add_class("pick")
    if found.waiting:
        yield from difference(screen, id)
    if (row["invalid"] or row["conflicts"] or row["status"] == "rejected") and not row["purged"]:
        yield from failed_records(screen, found)
    yield screen.table("Decisions", store.decisions(id).drop("attempt", "contract").tail(LATEST))
    yield screen.table("Checks passed", checks.filter(action="pass").drop("action", "message"))
    attempts = store.attempts(screen.feed).filter(batch=id).drop("batch", "ended_at")
    yield screen.table("Latest attempts", attempts.tail(LATEST))
    yield note(f"{row['size_bytes']:,} bytes, SHA-256 {row['artifact']}")


def decision(screen: Screen, found: Batch) -> w.VBox:
    """Its buttons wait for an actor and a reason. Each decision uses its reason up, so a double click makes one."""
    store = screen.store
    actor, reason = screen.session.actor, screen.kept("reason", lambda: w.Text(placeholder="reason"))
    overlap = screen.kept("overlap", lambda: w.Dropdown(options=OVERLAPS))

    def decide(how: Callable[..., Outcome], **choice: object) -> None:
        given, reason.value = reason.value, ""
        try:
            outcome = how(found.id, actor=actor.value, reason=given, **choice)
        finally:
            screen.redraw()  # a refusal means that someone else has decided, and the screen should say what
        said = [f"{outcome.file} is now {outcome.status}: {outcome.accepted:,} records accepted.", *outcome.reasons]
        screen.notice.value = note(said, "wary" if outcome.refused else "good")

    actions = {
        "Release": lambda: decide(store.release, overlap=overlap.value),
        "Discard": lambda: decide(store.discard),
        "Retry": lambda: decide(store.retry),
    }
    buttons = [screen.kept(label, partial(screen.notice.button, label, action)) for label, action in actions.items()]

    def enable(*_: object) -> None:
        for button in buttons:
            button.disabled = not (actor.value.strip() and reason.value.strip())

    for box in (actor, reason):
        screen.kept((box, "watched"), partial(box.observe, enable, "value"))
    enable()
    overlaps = any(check.rule == "overlap" and check.action == "hold" for check in found.checks)
    offered = [*([overlap] if overlaps else []), *(buttons if found.status == "held" else buttons[1:])]
    prompt = w.HTML(heading("Decide") + note("Give your name and a reason. Both are recorded."))
    return w.VBox([prompt, bar(actor, reason, *offered)])


def difference(screen: Screen, id: str) -> Parts:
    """What a waiting batch would change, if it is known to be the correction of another."""
    try:
        changes = screen.store.diff(screen.feed, id, summary=True)
    except StoreError:
        raise
    except LabError:  # it corrects nothing, or could not be read
        return
    yield heading(f"Against {changes.old}") + note(changes.caveats, "wary")
    if changes.totals is not None:
        yield screen.pages("Totals that differ", changes.totals)
    yield bar(screen.notice.button("Show the records that differ", partial(screen.go_to, differing_records, id)))


def differing_records(screen: Screen, id: str) -> Parts:
    changes = screen.store.diff(screen.feed, id)
    assert changes.records is not None
    yield title("Records that differ") + note([f"Old: {changes.old}", f"New: {changes.new}"])
    yield screen.pages("Records", trail.readable(changes.records.drop("artifact", "attempt", "batch"), screen.zone))


def arrivals(screen: Screen) -> Parts:
    store = screen.store
    contract = store.latest_contract(screen.feed)
    yield title(f"Arrivals of {screen.feed}")
    if not (contract and contract.calendar):
        yield note("Its contract has no [calendar], so nothing is expected.")
        return
    yield screen.table("Now", store.due(contract).drop("feed"))
    yield screen.pages("Expected days, newest first", store.arrivals(contract).drop("feed").reverse())


def rejected(screen: Screen) -> Parts:
    rows = screen.store.batches(screen.feed).reverse().with_columns(failed=pl.col("invalid") + pl.col("conflicts"))
    rows = rows.filter((pl.col("failed") > 0) | (pl.col("status") == "rejected"), ~pl.col("purged"))
    yield title(f"Rejected records of {screen.feed}")
    if rows.is_empty():
        yield note("No retained record has a problem.")
        return
    named = rows.select("batch", "file", "status", "failed").rows()
    chosen = screen.menu("batch", [(f"{file} ({status}, {n:,} failed) {id}", id) for id, file, status, n in named])
    yield screen.controls(chosen)
    yield from failed_records(screen, screen.store.batch(chosen.value))


def failed_records(screen: Screen, found: Batch) -> Parts:
    rejects = finding.Rejects(screen.store.scan_problems(found.id))
    kinds = [(f"{column or 'row'}: {rule} ({n:,})", (column, rule)) for column, rule, n in rejects.kinds.rows()]
    kind = screen.menu("problem", [("every problem", ()), *kinds])
    numbers = rejects.numbers(kind.value)

    def pick(row: Row) -> None:
        reading = found.judged.id if found.judged else None
        screen.go_to(trail.source, found.id, reading, row["record"], row["line"], row["_problems"])

    yield screen.controls(kind)
    yield screen.pages("Failed records", partial(rejects.page, numbers), pick, count=len(numbers), hidden=["_problems"])
