"""Expected arrivals. Nothing happens when a file fails to come, so the calendar is compared with the ledger."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median_high
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import polars as pl

from lab.errors import LabError, NotFound, Refused
from lab.feeds.contract import Contract
from lab.pipeline.calendar.schedule import DeliveryCalendar
from lab.pipeline.context import Context
from lab.pipeline.display import COUNT, DAY, FLAG, TEXT, TIME, table
from lab.pipeline.results.view import View
from lab.pipeline.settling import policy
from lab.store.entries import Admitted
from lab.store.ledger import aware
from lab.store.state import Batch, Feed, State
from lab.zones import zone

Feeds: TypeAlias = Iterable[str | Path | Contract]
MaxAge: TypeAlias = timedelta | Literal["calendar"]
NEIGHBOURS = 7  # the usual time of arrival is the median over a delivery, and so many before it and after it


class Opened(Protocol):
    """What `require_fresh` needs of the `lab.Store` that it is given."""

    context: Context


class Arrival(NamedTuple):
    """A batch, and the day that its data is for."""

    day: date
    current_to: datetime  # the end of that day, or the time of receipt if that is earlier
    received_at: datetime
    batch: str
    assumed: bool  # nothing states the day, so it was taken from the time of receipt


@dataclass
class Watch:
    """One feed at one moment, under the contract that says what to expect of it."""

    context: Context
    state: State
    contract: Contract
    now: datetime

    def __post_init__(self) -> None:
        name, calendar = self.contract.name, self.contract.calendar
        self.zone, self.feed = zone(self.contract.timezone), self.state.feeds.get(name) or Feed(name)
        self.schedule = DeliveryCalendar(calendar, self.contract.timezone) if calendar else None
        self.column = calendar.effective if calendar else None
        self.admissions = {admission.batch: admission for admission in self.feed.admissions}
        self.dated: dict[str, Arrival] = {}
        for batch in self.feed.batches:
            counts = batch.waiting or batch.superseded_by or batch.id in self.admissions
            if counts and (arrival := self._date(batch)):
                self.dated[batch.id] = arrival

    @cached_property
    def _delays(self) -> list[tuple[datetime, timedelta]]:
        """When each delivery came, and how long after a due time. A correction may come at any hour."""
        receipts = sorted(each.received_at for each in self.feed.batches if not (each.superseded or each.to_supersede))
        return [(each, self.schedule.delay(each)) for each in receipts] if self.schedule else []

    def _assumed_day(self, received_at: datetime) -> date:
        """The expected day whose usual time of arrival is nearest, but no later than the next one that is due."""
        if not (self.schedule and self._delays):
            return received_at.astimezone(self.zone).date()
        place = bisect_left(self._delays, (received_at,))
        around = self._delays[max(0, place - NEIGHBOURS) : place + NEIGHBOURS + 1]
        nearest = self.schedule.nearest(received_at - median_high(delay for _, delay in around))
        return min(nearest, self.schedule.following(self.schedule.last_due(received_at)))

    def arrivals(self, admissions: Iterable[Admitted]) -> list[Arrival]:
        """Repeats and duplicates are left out, whatever date they claim, and so is data for a day still to come."""
        today = self.now.astimezone(self.zone).date()
        found = (self.dated[a.batch] for a in admissions if self._brings_news(a) and a.batch in self.dated)
        expected_for = self.schedule.expected_for if self.schedule else lambda day: day
        return [a for a in found if a.assumed or min(a.day, expected_for(a.day)) <= today]

    def usable(self, published: Admitted | None, others: Iterable[Admitted]) -> Arrival | None:
        """The newest data that a reader gets: a publication if there is one, or else the newest of the others."""
        return max(self.arrivals([published] if published else others), default=None)

    def days(self) -> Iterator[dict[str, Any]]:
        """Each expected day from the first arrival to the next one that is not yet due."""
        if (schedule := self.schedule) is None:
            return
        came = self._by_expected_day(schedule)
        refused = (self.dated[batch.id] for batch in self.feed.batches if batch.waiting and batch.id in self.dated)
        waiting = {schedule.expected_for(arrival.day): arrival for arrival in refused}
        last = schedule.last_due(self.now)
        day = min([*came, *waiting, schedule.following(last)]) if came or waiting else last
        while day <= schedule.following(last):
            row: dict[str, Any] = {"feed": self.contract.name, "expected": day, "due_at": schedule.due_at(day)}
            row["status"] = "missing" if day <= last else "not due"
            if arrival := came.get(day) or waiting.get(day):
                batch = self.state.batches[arrival.batch]
                row |= arrival._asdict() | {"status": batch.status, "file": batch.received.file}
                if day in came:
                    row["status"] = "on time" if arrival.received_at <= row["due_at"] else "came late"
                    row["applied_at"] = self.feed.admitted_at[self.admissions[batch.id].number]
            yield row
            day = schedule.following(day)

    def summary(self, max_age: timedelta | None) -> dict[str, Any]:
        usable = self.usable(self.feed.published(), self.feed.active.values())
        row: dict[str, Any] = {"feed": self.contract.name, "status": "ok"}
        if usable:
            age = hours(self.now - usable.current_to)
            row |= {"data_for": usable.day, "age_hours": age, "batch": usable.batch, "assumed": usable.assumed}
        if max_age is not None and (usable is None or self.now - usable.current_to > max_age):
            row["status"] = "stale"
        if schedule := self.schedule:
            expected = schedule.following(usable.day) if usable else schedule.last_due(self.now)
            gaps = [day for day in self.days() if "applied_at" not in day and day["due_at"] < self.now]
            row |= {"expected": expected, "due_at": schedule.due_at(expected), "missed": len(gaps)}
            if row["due_at"] < self.now:
                row |= {"status": "late", "late_hours": hours(self.now - row["due_at"])}
        return row | {"waiting": sum(batch.waiting for batch in self.feed.batches)}

    def _brings_news(self, admission: Admitted) -> bool:
        batch = self.state.batches[admission.batch]
        return bool(admission.publication) or (not admission.repeats and batch.status == "applied")

    def _by_expected_day(self, schedule: DeliveryCalendar) -> dict[date, Arrival]:
        """The first arrival for each day. A file that follows a gap also answers those of its days that it holds."""
        arrivals = self.arrivals(self.feed.active.values())
        came = {schedule.expected_for(arrival.day): arrival for arrival in reversed(arrivals)}
        for before, day in pairwise(sorted(came)):
            batch = self.state.batches[came[day].batch]
            if self.column and batch.judged and not batch.purged and schedule.following(before) < day:
                for held in policy.days_in(self.context, batch.judged, self.contract):
                    if held > before:
                        came.setdefault(schedule.expected_for(held), came[day])
        return came

    def _date(self, batch: Batch) -> Arrival | None:
        """None for purged records that were never dated by the column that the calendar now names."""
        admission, reading, received_at = self.admissions.get(batch.id), batch.judged, batch.received_at
        day = admission.effective if admission and not batch.waiting else None
        if self.column and reading:
            then = self.context.contract(reading.contract).calendar
            if day is None or not (then and then.effective == self.column):
                if batch.purged:
                    return None
                day = policy.latest_day(self.context, reading, self.contract)
        day = day or batch.control.business_date
        assumed = day is None
        mended = (old for old in (*batch.superseded, batch.to_supersede) if old and old.id in self.dated)
        if (old := next(mended, None)) and day in (None, self.dated[old.id].day):
            day, assumed = self.dated[old.id].day, assumed and self.dated[old.id].assumed
            received_at = self.dated[old.id].received_at if old.id in self.admissions else received_at
        day = day or self._assumed_day(received_at)
        end = datetime.combine(day, time.max, self.zone).astimezone(UTC)
        return Arrival(day, min(end, received_at), received_at, batch.id, assumed)


def hours(span: timedelta) -> float:
    return round(span / timedelta(hours=1), 1)


def latest_contract(context: Context, state: State, feed: str) -> Contract | None:
    """The calendar is no part of an output version, so it is read from the contract of the feed's latest attempt."""
    attempts = (a.started for a in reversed(state.attempts.values()))
    jobs = (job.queued for job in reversed(state.jobs.values()))
    found = next(
        (e for entries in (attempts, jobs) for e in entries if state.batches[e.batch].received.feed == feed), None
    )
    return context.contract(found.contract) if found else None


def watches(context: Context, feeds: Feeds, now: datetime | None, *, calendar: bool) -> list[Watch]:
    """The named feeds as they stood at `now`; with none named, all that can be judged."""
    state, now = context.ledger.as_of(now), aware(now or context.ledger.clock())
    # A feed's name has no dot or slash, so anything with one is a contract file.
    named, found = list(feeds), []
    for feed in named or list(state.feeds):
        contract: Contract | None
        if isinstance(feed, str) and not {".", "/"} & set(feed):
            contract = latest_contract(context, state, state.feed(feed).name)
        else:
            contract = feed if isinstance(feed, Contract) else Contract.load(feed)
        if contract and (contract.calendar or not calendar):
            found.append(Watch(context, state, contract, now))
        elif named:
            name = contract.name if contract else feed
            raise LabError(f"the contract of {name} has no [calendar], so nothing is due. Add one, or give a max age.")
    if not found:
        raise NotFound("no feed in this store has a [calendar]. Name a contract file that has one, or give a max age.")
    return found


def due(context: Context, feeds: Feeds, now: datetime | None, age: timedelta | None) -> pl.DataFrame:
    rows = [watch.summary(age) for watch in watches(context, feeds, now, calendar=age is None)]
    owed = {"expected": DAY, "due_at": TIME, "late_hours": pl.Float64()}
    usable = {"data_for": DAY, "age_hours": pl.Float64(), "batch": TEXT}
    return table(rows, feed=TEXT, status=TEXT, **owed, **usable, missed=COUNT, waiting=COUNT, assumed=FLAG)


def arrivals(context: Context, feeds: Feeds, now: datetime | None) -> pl.DataFrame:
    rows = [day for watch in watches(context, feeds, now, calendar=True) for day in watch.days()]
    came = {"batch": TEXT, "applied_at": TIME, "assumed": FLAG, "file": TEXT, "received_at": TIME}
    return table(rows, feed=TEXT, expected=DAY, due_at=TIME, status=TEXT, **came)


def require_fresh(store: Opened, feed: str, max_age: MaxAge = "calendar", now: datetime | None = None) -> None:
    """Refuse if a feed's usable data is older than `max_age` or, by default, if a later delivery is overdue."""
    state = store.context.ledger.as_of(now)
    if state.feed(feed).current is None:
        raise Refused(f"{feed} is stale: it has no usable data.", feed=feed)
    require_fresh_view(View.of(store.context, state, feed), state, max_age, now)


def require_fresh_view(view: View, state: State, max_age: MaxAge, now: datetime | None = None) -> None:
    """The same for the very version and publication that a reader has pinned in `state`."""
    if max_age != "calendar" and not isinstance(max_age, timedelta):
        raise LabError(f'max_age is a timedelta or "calendar", not {max_age!r}')
    contract = latest_contract(view.context, state, view.feed) or view.contract
    if max_age == "calendar" and contract.calendar is None:
        raise LabError(f"the contract of {view.feed} has no [calendar] to judge it by. Add one, or give a max age.")
    watch = Watch(view.context, state, contract, aware(now or view.context.ledger.clock()))
    usable = watch.usable(view.admission, filter(view.version.has, watch.feed.active.values()))
    if usable is None:
        raise Refused(f"{view.feed} is stale: it has no usable data for today or earlier.", feed=view.feed)
    subject = f"{view.feed} is stale: its data is for {usable.day}"
    if isinstance(max_age, timedelta):
        if (age := watch.now - usable.current_to) > max_age:
            raise Refused(f"{subject}, {hours(age)} hours old, and {hours(max_age)} are allowed.", feed=view.feed)
    elif watch.schedule and watch.schedule.due_at(owed := watch.schedule.following(usable.day)) < watch.now:
        raise Refused(f"{subject}, and the delivery for {owed} is overdue.", feed=view.feed)
