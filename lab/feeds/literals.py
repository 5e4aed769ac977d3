"""Values written in a contract (`min`, `max`, `one_of`, `required_keys`), as the type of their column."""

import math
from datetime import UTC, date, datetime
from decimal import Context, Decimal
from typing import Any
from zoneinfo import ZoneInfo

from lab.feeds.contract import DIGITS, Column


def typed(value: Any, column: Column, timezone: str) -> Any:
    """Raises ValueError or ArithmeticError for a value that the column could not hold."""
    text = str(value)
    match column.type:
        case "text" if isinstance(value, str):
            return value
        case "boolean" if isinstance(value, bool):
            return value
        case "integer" if -(2**63) <= Decimal(text) < 2**63 and Decimal(text) % 1 == 0:
            return int(Decimal(text))
        case "decimal":
            number = Decimal(text).quantize(Decimal(10) ** -(column.scale or 0), context=Context(prec=DIGITS))
            if number == Decimal(text):
                return number
        case "float" if math.isfinite(float(text)):
            return float(text)
        case "date":
            return date.fromisoformat(text)
        case "timestamp":
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or ZoneInfo(timezone)).astimezone(UTC)
    raise ValueError(text)


def spelled(value: Any) -> Any:
    """A typed value in the one form that survives JSON."""
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.isoformat() if isinstance(value, date) else value
