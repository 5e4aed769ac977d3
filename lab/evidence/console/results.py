"""The panels about results: from a total down to a source line, and from a record on to what used it."""

import json
from functools import partial

import ipywidgets as w
import polars as pl

from lab.errors import LabError
from lab.evidence.console import paging
from lab.evidence.console.panel import Panel, Session, Source
from lab.evidence.console.parts import Pages, Row, bar, button, field, heading, note, offer, plain, table, text
from lab.pipeline import versions
from lab.pipeline.results.selection import Where

UNTOTALLED_FILTERS = 4


def given(fields: w.HBox) -> dict[str, str]:
    return {box.placeholder: box.value.strip() for box in fields.children if box.value.strip()}


def ask_for(fields: w.HBox, names: list[str]) -> list[w.Text]:
    """Give a bar a box for each name, and return the boxes if they are new."""
    if [box.placeholder for box in fields.children] == names:
        return []
    fields.children = [field(name) for name in names]
    return list(fields.children)


def beside_origin(rows: pl.DataFrame) -> pl.DataFrame:
    origin = rows.select(file="_file", record="_record", line="_line")
    values = rows.drop("_file", "_record", "_line", "_batch", "_reading")
    return origin.hstack(values.rename(lambda name: f"{name} " if name in origin.columns else name))


class Totals(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.version, self.publication, self.filters = w.Dropdown(), w.Dropdown(), bar()
        for menu in (self.version, self.publication):
            menu.observe(self.notice.guard(self._open), "value")
        self.choices, self.caveats, self.source = bar(), w.HTML(), Source(self)
        self.totals = Pages(self.notice, self._drill)
        self.records = Pages(self.notice, lambda row: self.source.show(row["_reading"], row["_record"], row["_line"]))
        self.children = (self.choices, self.caveats, self.notice, self.totals, self.records, self.source)

    def load(self) -> None:
        self._reset()
        feed = self.store.context.state.feed(self.feed)
        if feed.current is None:
            self.choices.children, self.caveats.value = (), note(f"Nothing has been applied to {self.feed}.")
            return
        self.version.options = self.publication.options = ()
        offer(
            self.version, [(name + " (current)" * (name == feed.current), name) for name in feed.versions], feed.current
        )
        numbers = [a.publication for a in reversed(feed.admissions) if a.publication]
        offer(self.publication, [("latest publication", 0), *((f"publication {n}", n) for n in numbers)])
        self.choices.children = (self.version, *([self.publication] if numbers else []), self.filters)
        self._open()

    def _reset(self) -> None:
        for part in (self.totals, self.records, self.source):
            part.clear()

    def _open(self) -> None:
        self._reset()
        view = self._view = self.store.view(
            self.feed, version=self.version.value, publication=self.publication.value or None
        )
        self.caveats.value = "".join(note(caveat, "wary") for caveat in view.caveats + view.purge_notice())
        self._totals = view.totals() if view.contract.totals else None
        names = versions.groups(view.contract)
        if self._totals is None:
            columns = view.shape().drop("_record", "_line").columns
            names = [name for name in view.contract.key if name in columns] or columns[:UNTOTALLED_FILTERS]
        for box in ask_for(self.filters, names):
            box.observe(self.notice.guard(self._list), "value")
        self._list()

    def _list(self) -> None:
        self._reset()
        if self._totals is None:
            self._behind("Records", given(self.filters), None)
            return
        tests = (
            pl.col(name).cast(pl.String).str.to_lowercase().str.contains(part.lower(), literal=True)
            for name, part in given(self.filters).items()
        )
        self.totals.show("Totals", self._totals.filter(True, *tests))

    def _drill(self, total: Row) -> None:
        where = {name: total[name] for name in versions.groups(self._view.contract)}
        self.source.clear()
        count = None if self._view.purged else total["records"]
        self._behind(f"Records behind {plain(total['total']) or 'this missing total'}", where, count)

    def _behind(self, title: str, where: Where, count: int | None) -> None:
        self.records.show(title, partial(paging.records, self._view, where), count, beside_origin)


def readable(results: pl.DataFrame) -> pl.DataFrame:
    rows = (json.loads(values or "{}") for values in results["values"])
    values = [", ".join(f"{k}={'(missing)' if v is None else v}" for k, v in row.items()) or None for row in rows]
    return results.with_columns(values=pl.Series(values, dtype=pl.String)).rename({"output_version": "version"})


class Trace(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.key, self.file, self.line = bar(), field("file or batch"), field("line")
        self.go = button("Trace", self.notice.guard(self._ask))
        self.hint, self.caveats, self.detail = w.HTML(), w.HTML(), w.HTML()
        self.records, self.results = Pages(self.notice), Pages(self.notice, self._pick)
        asking = bar(self.key, self.file, self.line, self.go)
        self.children = (self.hint, asking, self.notice, self.caveats, self.records, self.results, self.detail)

    def load(self) -> None:
        self._reset()
        state = self.store.context.state
        key = self.store.contract(self.feed).key if state.feed(self.feed).current else []
        ask_for(self.key, key)
        for box in (*self.key.children, self.file, self.line):
            box.value, box.continuous_update = "", True
        self.hint.value = note(f"Give {'a whole key, or ' if key else ''}a file and the line on which a record starts.")

    def _reset(self) -> None:
        self.caveats.value = self.detail.value = ""
        self.records.clear()
        self.results.clear()

    def _ask(self) -> None:
        self._reset()
        where, file, line = given(self.key), self.file.value.strip(), self.line.value.strip()
        if where and len(where) == len(self.key.children):
            self.show(file or self.feed, where)
        elif file and line.isdecimal():
            self.show(file, line=int(line))
        else:
            raise LabError("Fill in every part of the key, or a file and a line number. `lab trace` takes whole files.")

    def show(self, subject: str, where: Where | None = None, **place: int) -> None:
        self._reset()
        found = self.store.trace(subject, where, record=place.get("record"), line=place.get("line"))
        assert found.records is not None
        self.caveats.value = "".join(note(caveat, "wary") for caveat in found.caveats)
        self.records.show("Outcomes", found.records.drop("original_batch", "original_record"))
        self.results.show("Reached", found.results, view=readable)

    def _pick(self, result: Row) -> None:
        if result["kind"] == "export":
            export = self.store.exported(result["name"])
            self.detail.value = heading(export.id) + note(export) + table("History", export.history().drop("evidence"))
        elif result["kind"] == "calculation":
            made = self.store.calculation(result["name"].partition(" ")[0])
            inputs = self.store.calculations().filter(calculation=made.id)["inputs"].item()
            self.detail.value = heading(made.id) + note([f"As of commit {made.pinned}: {inputs}", *made.caveats])
            self.detail.value += f"<pre>{text(made.source)}</pre>"
        else:
            about = self.store.versions(result["name"]).filter(output_version=result["output_version"])
            self.detail.value = table("Output version", about.drop("source"))
            self.detail.value += f"<pre>{text(about['source'].item() or 'The records are their own output.')}</pre>"
