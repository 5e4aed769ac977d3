"""The screens from which results are looked up: totals, calculations and exports, and the trace of a record."""

from collections.abc import Mapping

import ipywidgets as w
import polars as pl

from lab import ORIGIN, Choice, LabError, StoreError, View
from lab.evidence.console import finding, trail
from lab.evidence.console.parts import Row, assignments, note, plain, title
from lab.evidence.console.screen import Parts, Screen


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
    yield screen.bar(version, *([publication] if numbers else []))

    choice = Choice(version=version.value, publication=publication.value or None)
    view = screen.store.view(feed, **choice)
    yield note(view.caveats + view.purge_notice(), "wary")
    if view.contract.totals:
        yield from finding.searched(screen, "Totals", view.totals(), lambda row: screen.go_to(total, choice, row))
    else:
        yield from searched_records(screen, "Records", view, {})


def total(screen: Screen, choice: Choice, opened: Row) -> Parts:
    """The total of the group that was opened, as it is now."""
    view = screen.store.view(screen.feed, **choice)
    where = {name: opened[name] for name in view.groups}
    (row,) = view.totals(where).to_dicts() or [{"total": None, "records": 0}]
    yield title(f"{plain(row['total']) or 'No total'} for {assignments(where, screen.zone) or 'all records'}")
    about = f"{view.feed} {view.version.name}, as of commit {view.commit}"
    yield note(about) + note(view.caveats + view.left_out(where), "wary")
    yield from searched_records(screen, "Records behind it", view, where, None if view.purged else row["records"])


def searched_records(screen: Screen, name: str, view: View, where: Row, count: int | None = None) -> Parts:
    columns = view.no_rows().drop(ORIGIN).select(finding.SEARCHABLE).columns
    typed = screen.typed(columns)
    yield screen.boxes(columns)
    yield records(screen, name, view, where, typed, None if typed else count)


def records(
    screen: Screen, name: str, view: View, where: Row, typed: Mapping[str, str], count: int | None = None
) -> w.VBox:
    """Rows of a view, read no further than the page needs. Each is beside its place in its file, and opens on that."""
    readings = {part.batch: part.reading for part in view.parts}
    ranks = finding.ranks(view.no_rows().schema, typed, screen.zone)

    def fetch(offset: int, limit: int) -> pl.DataFrame:
        rows = view.page(where, offset, limit, ranks)
        origin = rows.select(file=view.lineage(view.parts)["file"], record="_record", line="_line")
        return origin.hstack(rows.rename(lambda column: f"{column} " if column in origin.columns else column))

    def pick(row: Row) -> None:
        screen.go_to(trail.source, row["_batch"], readings[row["_batch"]], row["_record"], row["_line"])

    return screen.pages(name, fetch, pick, count=count, hidden=ORIGIN)


def calculations(screen: Screen) -> Parts:
    made = screen.store.calculations().with_columns(name="calculation", status=pl.when("behind").then(pl.lit("behind")))
    made = finding.matches(screen, made.reverse().select("name", "status", "stored_at", "inputs", "caveats"), ["name"])
    sent = screen.store.exports().reverse().rename({"export": "name"})
    sent = finding.matches(screen, sent.select("name", "status", "source", "records", "total", "caveats"), ["name"])
    yield title("Calculations and exports")
    yield screen.boxes(["name"])
    yield screen.pages("Calculations", made, lambda row: screen.go_to(trail.calculation, row["name"]))
    yield screen.pages("Exports", sent, lambda row: screen.go_to(trail.export, row["name"]))


def trace(screen: Screen) -> Parts:
    store, feed = screen.store, screen.feed
    view = store.view(feed) if store.versions(feed).height else None
    key = list(view.contract.key) if view else []
    files = [(f"{file} {id}", id) for id, file in store.batches(feed).reverse().select("batch", "file").rows()]
    subject, line = screen.menu("file", [("any file", feed), *files]), screen.box("line in the file")
    yield title(f"Trace a record of {feed}")
    yield note(f"Give {'its key, or ' if key else ''}its file and the line on which it starts, and press Enter.")
    yield screen.bar(*map(screen.box, key), subject, line)
    if view and (typed := screen.typed(key)):
        yield from by_key(screen, view, subject.value, typed)
    elif subject.value != feed and (number := line.value.strip()):
        if not number.isdecimal():
            raise LabError(f"A line is a number, and {number} is not one.")
        label = store.batch(subject.value).label
        yield from trail.reach(screen, f"line {number} of {label}", store.trace(subject.value, line=int(number)))


def by_key(screen: Screen, view: View, subject: str, typed: Mapping[str, str]) -> Parts:
    """The trace of the very key, or failing that the accepted records whose keys contain what was typed."""
    try:
        found = screen.store.trace(subject, typed) if len(typed) == len(view.contract.key) else None
    except StoreError:
        raise
    except LabError:  # no record has that key, or it is no value of the key's type
        found = None
    if found:
        yield from trail.reach(screen, assignments(dict(typed)), found)
    else:
        view = view if subject == screen.feed else view.only([subject])
        yield records(screen, "Accepted records that match", view, {}, typed)
