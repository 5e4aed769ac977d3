import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zipfile import ZipFile

import pytest

from lab import ContractError, LabError, NotFound, Refused, Store
from lab.cli import main
from lab.feeds.terms import Calendar
from lab.pipeline.calendar import require_fresh
from lab.pipeline.calendar.schedule import DeliveryCalendar
from lab.store.findings import Control

DAILY = '[calendar]\ndue = 16:00:00\nholidays = "ECB"\n'


class Clock:
    def set(self, text):
        self.now = datetime.fromisoformat(f"2026-{text}").replace(tzinfo=UTC)

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    clock = Clock()
    clock.set("03-30 12:00")  # the Monday before Easter
    return clock


@pytest.fixture
def store(location, clock):
    return Store(location, clock=clock)


def dated(day):
    return Control(business_date=date.fromisoformat(f"2026-{day}"))


def standing(store, *feeds, **settings):
    row = store.due(*feeds, **settings).row(0, named=True)
    return row["status"], row["expected"] and f"{row['expected']:%m-%d}", row["data_for"] and f"{row['data_for']:%m-%d}"


def test_feed_is_late_from_its_due_time_until_its_data_is_applied(desk, store, clock):
    desk.declare(more=DAILY)
    desk.send("1,A,1.00", control=dated("03-30"))
    clock.set("03-31 16:00")
    assert standing(store) == ("ok", "03-31", "03-30")
    clock.set("03-31 18:00")
    assert standing(store) == ("late", "03-31", "03-30")
    assert store.due().select("late_hours", "age_hours").row(0) == (2.0, 30.0)
    clock.set("03-31 19:00")
    desk.send("2,A,1.00", control=dated("03-31"))
    assert standing(store) == ("ok", "04-01", "03-31")
    assert standing(store, now=datetime(2026, 3, 31, 18, tzinfo=UTC)) == ("late", "03-31", "03-30")


def test_nothing_is_due_on_weekends_and_the_calendars_holidays(desk, store, clock):
    desk.declare(more=DAILY)
    clock.set("04-02 12:00")
    desk.send("1,A,1.00")
    clock.set("04-07 15:00")
    assert standing(store) == ("ok", "04-07", "04-02")


@pytest.mark.parametrize("mode", ["events", "replace"])
@pytest.mark.parametrize("again", ["same bytes", "new date", "saved anew", "held"])
def test_yesterdays_data_again_or_a_held_file_is_not_todays_arrival(desk, store, clock, mode, again):
    desk.declare(top=f'mode = "{mode}"', more=DAILY)
    path = desk.save("1,A,1.00", "2,A,2.00")
    store.ingest(desk.contract, path)
    clock.set("03-31 12:00")
    files = {"saved anew": desk.save("2,A,2.0", "1,A,1.0"), "held": desk.save("3,A,0", "4,A,0")}
    outcome = store.ingest(
        desk.contract, files.get(again, path), control=dated("03-31") if again == "new date" else None
    )
    clock.set("03-31 17:00")
    assert outcome.status == ("held" if again == "held" else "duplicate")
    assert standing(store) == ("late", "03-31", "03-30")
    assert store.due()["waiting"].item() == (again == "held")


def test_release_makes_an_arrival_and_withdrawal_undoes_it(desk, store, clock, who):
    desk.declare(more=DAILY)
    desk.send("1,A,1.00")
    clock.set("03-31 17:00")
    quiet = desk.send(control=dated("03-31")).batch
    store.release(quiet, **who)
    assert standing(store)[0] == "ok"
    store.withdraw(quiet, **who)
    assert standing(store)[0] == "late"


def test_correction_of_yesterday_is_not_todays_arrival(desk, store, clock):
    desk.declare(more=DAILY)
    wrong = desk.send("1,A,1.00").batch
    clock.set("03-31 17:00")
    assert desk.send("1,A,2.00", supersedes=wrong).status == "applied"
    assert standing(store) == ("late", "03-31", "03-30")


def test_records_own_dates_outrank_the_control_file_and_a_future_date_hides_nothing(desk, store, clock):
    desk.declare(more=DAILY + 'effective = "day"')
    desk.send("1,A,1.00,2026-03-26", control=dated("03-30"))
    desk.send("2,A,1.00,2062-03-30")
    assert standing(store) == ("late", "03-27", "03-26")


def test_each_expected_day_shows_what_came_for_it(desk, store, clock):
    desk.declare(more=DAILY)
    desk.send("1,A,1.00")
    clock.set("04-01 10:00")
    desk.send("2,A,0", "3,A,0")
    clock.set("04-02 17:00")
    desk.send("4,A,1.00")
    assert [(f"{day:%m-%d}", status) for day, status in store.arrivals().select("expected", "status").rows()] == [
        ("03-30", "on time"),
        ("03-31", "missing"),
        ("04-01", "held"),
        ("04-02", "came late"),
        ("04-07", "not due"),
    ]
    assert store.due().select("status", "missed").row(0) == ("ok", 2)


def days(store):
    return {f"{day:%m-%d}": status for day, status in store.arrivals().select("expected", "status").rows()}


def test_a_calendar_added_later_dates_old_batches_by_their_records(desk, store):
    desk.send("1,A,1.00,2026-01-06", control=dated("03-30"))
    assert standing(store, desk.declare(more=DAILY + 'effective = "day"')) == ("late", "01-07", "01-06")


def test_days_are_missed_from_the_first_dated_file_on_unless_a_later_file_holds_them(desk, store, clock):
    desk.declare(more='[calendar]\nevery = "day"\ndue = 09:00:00\neffective = "day"')
    clock.set("03-31 12:00")
    for day in (21, 22, 25, 26, 27):
        desk.send(f"{day},A,1,2026-03-{day}")
    assert [day[3:] for day, status in days(store).items() if status == "missing"] == [
        "23",
        "24",
        "28",
        "29",
        "30",
        "31",
    ]
    assert store.due()["missed"].item() == 6
    desk.send(*(f"{day},A,1,2026-03-{day}" for day in (28, 30, 31)))
    assert [day[3:] for day, status in days(store).items() if status == "missing"] == ["23", "24", "29"]


def test_a_held_file_is_for_its_own_day_and_is_judged_by_its_receipt(desk, store, clock, who):
    desk.declare(more=DAILY + 'effective = "day"')
    clock.set("03-25 12:00")
    punctual = desk.send("1,A,0,2026-03-25", "2,A,0,2026-03-25")
    clock.set("03-27 12:00")
    desk.send("3,A,0,2026-03-26", "4,A,0,2026-03-26")
    store.release(punctual.batch, **who)
    assert days(store) == {"03-25": "on time", "03-26": "held", "03-27": "not due"}


@pytest.mark.parametrize(
    ("due", "receipts", "statuses"),
    [
        ("due = 09:00:00", ["23 08:00", "25 08:00", "26 08:00"], ["on time", "missing", "on time", "on time"]),
        ("due = 16:00:00", ["23 15:00", "25 00:10", "26 15:00"], ["on time", "came late", "missing", "on time"]),
        ("due = 16:00:00", ["23 05:00", "25 00:10", "26 05:00"], ["on time", "missing", "on time", "on time"]),
        ("due = 00:30:00", ["22 23:50", "24 00:10", "25 23:55"], ["on time", "on time", "missing", "on time"]),
        ("due = 09:00:00", ["23 11:00", "24 22:00", "26 11:00"], ["came late", "came late", "missing", "came late"]),
        ("due = 18:00:00", ["23 03:00", "24 03:10", "26 02:50"], ["on time", "on time", "missing", "on time"]),
        ("due = 23:30:00", ["23 00:20", "25 00:15", "26 00:20"], ["on time", "missing", "on time", "on time"]),
        ("due = 17:00:00", ["23 16:00", "24 03:00", "26 03:00"], ["on time", "on time", "missing", "on time"]),
        ("due = 23:00:00", ["24 00:30", "24 22:00", "26 22:00"], ["came late", "on time", "missing", "on time"]),
        ("due = 06:00:00", ["22 20:00", "23 20:00", "25 20:00"], ["on time", "on time", "missing", "on time"]),
        ("", ["23 08:00", "24 07:00", "26 08:00"], ["on time", "on time", "missing", "on time"]),
    ],
)
def test_an_undated_file_is_for_the_day_whose_usual_time_is_nearest(desk, store, clock, due, receipts, statuses):
    desk.declare(more=f'[calendar]\nevery = "day"\n{due}')
    for number, receipt in enumerate(receipts):
        clock.set(f"03-{receipt}")
        desk.send(f"{number},A,1")
    assert [days(store)[f"03-{day}"] for day in (23, 24, 25, 26)] == statuses
    assert store.due().select("status", "missed", "assumed").row(0) == ("ok", 1, True)


def test_only_a_day_that_nothing_states_is_shown_as_assumed(desk, store, clock):
    desk.declare(more=DAILY)
    desk.send("1,A,1", control=dated("03-30"))
    clock.set("03-31 17:00")
    desk.send("2,A,1")
    assert store.arrivals()["assumed"].to_list() == [False, True, None]
    assert store.arrivals().select("file", "received_at").rows()[1:] == [("file-2.csv", clock()), (None, None)]


def test_nothing_was_missed_before_a_feed_began(desk, store):
    desk.declare(more=DAILY)
    desk.send("1,A,1.00")
    assert (store.arrivals()["status"].to_list(), store.due()["missed"].item()) == (["on time"], 0)


def test_latest_contract_gives_the_calendar(desk, store, clock):
    desk.send("1,A,1.00")
    with pytest.raises(NotFound, match="no feed in this store has"):
        store.due()
    with pytest.raises(LabError, match="has no"):
        store.due("pay")
    desk.declare(more='[calendar]\nevery = "week"')
    desk.send("2,A,1.00")
    assert standing(store) == ("ok", "04-03", "03-27")


@pytest.mark.parametrize(
    ("calendar", "day", "expected", "following"),
    [
        (Calendar(every="day"), "01-03", "01-03", "01-04"),
        (Calendar(every="day", holidays="ECB"), "04-03", "04-02", "04-04"),
        (Calendar(), "01-03", "01-02", "01-05"),
        (Calendar(holidays="de-BY"), "01-05", "01-05", "01-07"),
        (Calendar(holidays="DE-Augsburg"), "01-05", "01-05", "01-07"),
        (Calendar(holidays="SA"), "01-09", "01-08", "01-11"),
        (Calendar(every="week", holidays="ECB"), "03-30", "04-02", "04-10"),
        (Calendar(every="week", holidays="SA"), "01-06", "01-08", "01-15"),
        (Calendar(every="month"), "01-31", "01-30", "02-27"),
    ],
)
def test_expected_days_follow_the_calendar(calendar, day, expected, following):
    schedule = DeliveryCalendar(calendar, "UTC")
    found = schedule.expected_for(date.fromisoformat(f"2026-{day}"))
    assert (f"{found:%m-%d}", f"{schedule.following(found):%m-%d}") == (expected, following)


@pytest.mark.parametrize("control", [None, dated("04-02")])
def test_next_morning_feed_is_due_after_its_lag(desk, store, clock, control):
    desk.declare(more='[calendar]\ndue = 06:00:00\nholidays = "ECB"\nlag = 1')
    clock.set("04-07 05:00")
    desk.send("1,A,1.00", control=control)
    clock.set("04-08 05:59")
    assert standing(store) == ("ok", "04-07", "04-02")
    clock.set("04-08 06:01")
    assert standing(store) == ("late", "04-07", "04-02")


def test_late_monthly_file_with_no_date_does_not_stand_in_for_the_next(desk, store, clock):
    desk.declare(more='[calendar]\nevery = "month"')
    clock.set("04-02 12:00")
    desk.send("1,A,1.00")
    clock.set("05-01 12:00")
    assert standing(store) == ("late", "04-30", "03-31")


def test_ecb_calendar_expects_exactly_the_days_that_the_ecb_published_since_2002():
    history = Path(__file__).parents[2] / "notebooks" / "eurofxref-hist.zip"
    lines = ZipFile(history).read("eurofxref-hist.csv").decode().splitlines()[1:]
    published = sorted(date.fromisoformat(line[:10]) for line in lines if line >= "2002")
    schedule = DeliveryCalendar(Calendar(holidays="ECB"), "Europe/Berlin")
    assert len(published) > 6000
    assert [schedule.following(day) for day in published[:-1]] == published[1:]


def test_calculation_refuses_stale_input_and_stores_nothing(desk, store, clock):
    desk.declare(more=DAILY)
    desk.send("1,A,1.00")
    steps, inputs = "def calculate(pay):\n    return pay.select('ids', 'id')", {"pay": {"max_age": "calendar"}}
    clock.set("03-31 17:00")
    with pytest.raises(Refused, match="pay is stale"):
        store.calculate("ids", python=steps, inputs=inputs)
    desk.send("2,A,1.00")
    assert store.calculate("ids", python=steps, inputs=inputs).id == "ids@1"


def test_due_time_is_local_across_a_clock_change():
    schedule = DeliveryCalendar(Calendar(due=datetime(2026, 1, 1, 16).time()), "Europe/Berlin")
    assert [schedule.due_at(date(2026, 3, day)).hour for day in (27, 30)] == [15, 14]


@pytest.mark.parametrize("code", ["Atlantis", "DE-XX", ""])
def test_unknown_holidays_are_named(code):
    with pytest.raises(ContractError, match=r"calendar\.holidays"):
        DeliveryCalendar(Calendar(holidays=code), "UTC")


def test_stale_input_is_refused_by_age_or_by_calendar(desk, store, clock):
    desk.declare(more=DAILY)
    clock.set("04-02 12:00")
    desk.send("1,A,1.00")
    clock.set("04-06 12:00")
    require_fresh(store, "pay")
    require_fresh(store, "pay", timedelta(days=4))
    with pytest.raises(Refused, match=r"96\.0 hours old, and 72\.0 are allowed"):
        require_fresh(store, "pay", timedelta(days=3))
    with pytest.raises(Refused, match="delivery for 2026-04-07 is overdue"):
        require_fresh(store, "pay", now=datetime(2026, 4, 7, 17, tzinfo=UTC))


def test_replacement_is_as_old_as_the_publication_that_readers_get(desk, store, clock):
    desk.declare(top='mode = "replace"', policy='late = "apply"', more=DAILY)
    desk.send("1,A,1.00", control=dated("03-30"))
    desk.send("1,A,2.00", control=dated("03-20"))
    assert standing(store) == ("late", "03-23", "03-20")


def test_command_exits_1_for_a_late_stale_or_never_delivered_feed(desk, location, tmp_path, capsys):
    def due(*words):
        status = main(["due", *words, "--store", str(location), "--json"])
        return status, [json.loads(line)["status"] for line in capsys.readouterr().out.splitlines()]

    desk.declare(more=DAILY)
    desk.send("1,A,1.00")
    desk.declare(name="silent", more=DAILY)
    (tmp_path / "silent.toml").write_text(desk.toml)
    assert due("--at", "2026-03-31T15:00") == (0, ["ok"])
    assert due("--at", "2026-03-31T15:00", "--max-age", "1d") == (1, ["stale"])
    assert due("--at", "2026-03-31T17:00", "--days") == (1, ["on time", "missing", "not due"])
    assert due("--at", "2026-03-31T15:00", "pay", str(tmp_path / "silent.toml")) == (1, ["ok", "late"])
