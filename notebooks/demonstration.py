"""A small store of made-up payments and rates, with something to look at in every tab of the review console."""

from contextlib import redirect_stderr
from datetime import UTC, datetime, timedelta
from io import StringIO
from pathlib import Path

from lab import Contract, Store

PAYMENTS = """
name = "payments"
key = ["id"]
[columns]
id = { type = "integer" }
account = { type = "text" }
currency = { type = "text", one_of = ["GBP", "JPY", "USD"] }
amount = { type = "decimal", scale = 2 }
paid_on = { type = "date" }
note = { type = "text", required = false }
[totals]
by = ["account", "currency"]
period = { column = "paid_on", every = "month" }
sum = "amount"
[policy]
max_invalid = 1
records = [20, 60]
[calendar]
every = "day"
due = 09:00:00
"""
RATES = """
name = "rates"
mode = "replace"
key = ["currency"]
[columns]
currency = { type = "text" }
rate = { type = "decimal", scale = 4 }
"""
VALUE = """\
def calculate(payments, rates):
    priced = payments.join("rate", rates, "currency")
    valued = priced.convert("euro", "amount", per="rate", into="euros", scale=2, rounding="half_even")
    return valued.aggregate("sum", "account", euros=pl.col("euros").sum())
"""
LARGEST = "SELECT id, account, amount FROM payments WHERE currency = 'GBP' ORDER BY amount DESC LIMIT 5"
DAYS = 12
LATE, MISSING, SET_ASIDE, REJECTED, SHORT = 3, 5, 7, 9, 11
SPOILED = {SET_ASIDE: ["1,A,USD,99.00,{day},"], REJECTED: ["9001,B,US$,12.345,{day},", "9002,,GBP,n/a,31/31/31,"]}


def build(folder: Path, location: str | Path | None = None) -> Store:
    """The deliveries are dated over the last days, so that the calendar has a past to show."""
    today = datetime.now(UTC).replace(hour=8, minute=0, second=0, microsecond=0)
    now = today
    location = location or folder / "store"
    store = Store(location, clock=lambda: now)

    def deliver(contract: str, name: str, *lines: str) -> None:
        (folder / name).write_text("\n".join([*lines, ""]))
        store.ingest(Contract.parse(contract), folder / name)

    for number in (n for n in range(DAYS) if n != MISSING):
        now = today - timedelta(days=DAYS - number, hours=-5 * (number == LATE))
        day, first = now.date(), number * 100 + 1
        rows = [
            f"{n},{'ABC'[n % 3]},{('GBP', 'JPY', 'USD')[n // 3 % 3]},{n * 37 % 500}.{n % 100:02},{day},"
            + "by cheque" * (n % 4 > 0)
            for n in range(first, first + (4 if number == SHORT else 30 + number * 7 % 9))
        ]
        spoiled = (row.format(day=day) for row in SPOILED.get(number, ()))
        deliver(PAYMENTS, f"payments-{day}.csv", "id,account,currency,amount,paid_on,note", *rows, *spoiled)
        if number in (SET_ASIDE, SHORT):
            deliver(RATES, f"rates-{day}.csv", "currency,rate", "GBP,0.85", "JPY,160", f"USD,1.{number:02}")
            with redirect_stderr(StringIO()):  # its caveats belong on the console's screens
                store.export(store.calculate("value", python=VALUE).id)
                store.calculate("largest", sql=LARGEST)
    return Store(location)
