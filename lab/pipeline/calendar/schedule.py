"""A supplier's calendar: the days for which it owes a delivery, and when each is due."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from lab.errors import ContractError
from lab.feeds.terms import Calendar
from lab.zones import zone

DAY = timedelta(days=1)


def open_days(calendar: Calendar) -> Callable[[date], bool]:
    """Whether the supplier works on a day. A country's code also brings its own weekend."""
    if calendar.holidays is None:
        return lambda day: calendar.every == "day" or day.weekday() < 5
    import holidays

    code, _, region = calendar.holidays.upper().partition("-")
    try:
        closed = holidays.country_holidays(code)  # which also knows the markets
        if region:
            spelt = {name.upper(): name for name in (*closed.subdivisions, *closed.subdivisions_aliases)}
            closed = holidays.country_holidays(code, subdiv=spelt.get(region, region))
    except (NotImplementedError, TypeError):
        raise ContractError(
            f"calendar.holidays is {calendar.holidays!r}, which the holidays library does not know. "
            'Use a country ("DE"), a region ("DE-BY") or a market ("ECB", "NYSE").'
        ) from None
    return (lambda day: day not in closed) if calendar.every == "day" else closed.is_working_day


class DeliveryCalendar:
    """An expected day is each open day, or the last open day of each week or month."""

    def __init__(self, calendar: Calendar, timezone: str) -> None:
        self.calendar, self.zone, self._is_open = calendar, zone(timezone), open_days(calendar)

    def shifted(self, day: date, count: int) -> date:
        """So many open days later, or earlier."""
        step = DAY if count > 0 else -DAY
        for _ in range(abs(count)):
            day += step
            while not self._is_open(day):
                day += step
        return day

    def expected_for(self, day: date) -> date:
        """The expected day that data for `day` answers. A closed day goes with the open one before it."""
        if self.calendar.every == "week":
            day += DAY * ((5 - day.weekday()) % 7)  # to Saturday, as some working weeks begin on Sunday
        elif self.calendar.every == "month":
            day = (day.replace(day=1) + DAY * 31).replace(day=1) - DAY
        return self.shifted(day + DAY, -1)

    def following(self, day: date) -> date:
        """The expected day after the one that `day` answers."""
        day = expected = self.expected_for(day)
        while self.expected_for(day) <= expected:
            day += DAY
        return self.expected_for(day)

    def due_at(self, expected: date) -> datetime:
        day = self.shifted(expected, self.calendar.lag)
        return datetime.combine(day, self.calendar.due, self.zone).astimezone(UTC)

    def nearest(self, moment: datetime) -> date:
        """The expected day whose due time is nearest."""
        before = self.last_due(moment)
        return min(before, self.following(before), key=lambda day: abs(moment - self.due_at(day)))

    def delay(self, received_at: datetime) -> timedelta:
        """How long after its due time a file came, going by the hour alone. It is negative for one that was early.

        A due time after noon counts as noon here, so a file that came earlier on that same day is early, by any hours.
        """
        past_noon = max(datetime.combine(date.min, self.calendar.due) - (datetime.min + DAY / 2), timedelta(0))
        return received_at - self.due_at(self.nearest(received_at + past_noon))

    def last_due(self, now: datetime) -> date:
        """The latest expected day whose time has passed."""
        day = now.astimezone(self.zone).date()
        while self.due_at(self.expected_for(day)) >= now:
            day -= DAY
        return self.expected_for(day)
