"""The screens from which results are looked up: totals, calculations and exports, and the trace of a record."""

from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from lab import ORIGIN, View
from lab.errors import LabError, NotFound, StoreError
from lab.evidence.console import finding, trail
from lab.evidence.console.parts import Pages, Row, assignments, note, plain, title
from lab.evidence.console.screen import Parts, Screen

UNTOTALLED_BOXES = 4
PLACE = ("file or batch", "line")


def totals(screen: Screen) -> Parts:
    feed, versions = screen.feed, screen.store.versions(screen.feed)
    yield title(f"Totals of {feed}")
    if versions.is_empty():
        yield note(f"Nothing has been applied to {feed}.")
        return
    current = versions.filter("current")["output_version"].item()
    names = [(name + " (current)" * (name == current), name) for name in versions["output_version"]]
    numbers = [(f"publication {n}", n) for n in screen.store.publications(feed)["publication"].reverse()]
    version = screen.menu("version", names, current)
    publication = screen.menu("publication", [("latest publication", 0), *numbers])
    yield screen.controls(version, *([publication] if numbers else []))

    view = screen.store.view(feed, version=version.value, publication=publication.value or None)
    groups = view.groups if view.contract.totals else searched_by(view)
    yield screen.controls(*map(screen.box, groups))
    yield note(view.caveats + view.purge_notice(), "wary")
    if view.contract.totals:
        rows = finding.matches(view.totals(), screen.typed(groups), view.contract.timezone)
        yield screen.pages("Totals", rows, lambda row: screen.go_to(total, view, row))
    else:
        yield records(screen, "Records", view, partial(finding.matching_records, view, screen.typed(groups)))


def searched_by(view: View) -> list[str]:
    columns = view.no_rows().drop(ORIGIN).columns
    return [name for name in view.contract.key if name in columns] or columns[:UNTOTALLED_BOXES]


def total(screen: Screen, view: View, row: Row) -> Parts:
    where = {name: row[name] for name in view.groups}
    yield title(f"{plain(row['total']) or 'No total'} for {assignments(where, screen.zone) or 'all records'}")
    about = f"{view.feed} {view.version.name}, as of commit {view.commit}"
    yield note(about) + note(view.caveats + view.left_out(where), "wary")
    count = None if view.purged else row["records"]
    yield records(screen, "Records behind it", view, partial(view.page, where), count)


def records(
    screen: Screen, name: str, view: View, fetch: Callable[[int, int], pl.DataFrame], count: int | None = None
) -> Pages:
    """Rows of a view, each beside its place in its file, and opening on its supplied bytes."""
    readings = {part.batch: part.reading for part in view.parts}

    def beside_origin(offset: int, limit: int) -> pl.DataFrame:
        rows = fetch(offset, limit)
        origin = rows.select(file=view.lineage(view.parts)["file"], record="_record", line="_line")
        return origin.hstack(rows.rename(lambda column: f"{column} " if column in origin.columns else column))

    def pick(row: Row) -> None:
        screen.go_to(trail.source, row["_batch"], readings[row["_batch"]], row["_record"], row["_line"])

    return screen.pages(name, beside_origin, pick, count=count, hidden=ORIGIN)


def calculations(screen: Screen) -> Parts:
    yield title("Calculations and exports")
    yield screen.controls(screen.box("name"))
    typed = screen.typed(["name"])
    made = screen.store.calculations().reverse().select("stored_at", "inputs", "caveats", name="calculation")
    made = finding.matches(made.select("name", pl.exclude("name")), typed)
    yield screen.pages("Calculations", made, lambda row: screen.go_to(trail.calculation, row["name"]))
    sent = screen.store.exports().reverse().rename({"export": "name"})
    sent = finding.matches(sent.select("name", "status", "source", "records", "total", "caveats"), typed)
    yield screen.pages("Exports", sent, lambda row: screen.go_to(trail.export, row["name"]))


def trace(screen: Screen) -> Parts:
    store, feed = screen.store, screen.feed
    view = store.view(feed) if store.versions(feed).height else None
    key = list(view.contract.key) if view else []
    file, line = (screen.box(f"{name} " if name in key else name) for name in PLACE)
    yield title(f"Trace a record of {feed}")
    yield note(f"Give {'its key, or ' if key else ''}its file and the line on which it starts, and press Enter.")
    yield screen.controls(*map(screen.box, key), file, line)
    subject = batch_named(screen, file.value.strip()) if file.value.strip() else feed
    if view and (typed := screen.typed(key)):
        yield from by_key(screen, view, subject, typed)
    elif subject != feed and (number := line.value.strip()):
        if not number.isdecimal():
            raise LabError(f"A line is a number, and {number} is not one.")
        label = store.batch(subject).label
        yield from trail.reach(screen, f"line {number} of {label}", store.trace(subject, line=int(number)))


def batch_named(screen: Screen, words: str) -> str:
    """The one batch whose id or file's name matches best."""
    rows = screen.store.batches(screen.feed).select("batch", "file")
    tests = [finding.ranks(rows.schema, {column: words}, "UTC") for column in rows.columns]
    for rank in zip(*tests, strict=True):
        if (found := rows.filter(pl.any_horizontal(rank))).height == 1:
            return str(found["batch"].item())
        if found.height:
            names = "; ".join(f"{file} ({id})" for id, file in found.tail(3).rows())
            raise LabError(f"{found.height:,} batches match {words}. Give the id of one, such as: {names}")
    raise NotFound(f"No file or batch of {screen.feed} matches {words}.")


def by_key(screen: Screen, view: View, subject: str, typed: Mapping[str, str]) -> Parts:
    """The trace of the very key, or failing that the accepted records whose keys contain what was typed."""
    found = None
    if len(typed) == len(view.contract.key):
        try:
            found = screen.store.trace(subject, typed)
        except StoreError:
            raise
        except LabError:  # no record has that key, or it is no value of the key's type
            found = None
    if found:
        yield from trail.reach(screen, assignments(dict(typed)), found)
    else:
        view = view if subject == screen.feed else view.only([subject])
        name = f"Accepted records that match {assignments(dict(typed))}"
        yield records(screen, name, view, partial(finding.matching_records, view, typed))
