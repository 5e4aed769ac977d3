"""What the peers have in common: their least promises, and the check of a delivery against its control file."""

import csv
import json
from pathlib import Path

PROMISES = ("repeat", "order", "reuse", "invalid", "truncation", "kill", "acknowledgement")


def miscounted(file: Path) -> bool:
    if not (control := file.with_suffix(".json")).exists():
        return False
    with file.open(newline="", encoding="utf-8") as lines:
        return bool(sum(1 for _ in csv.reader(lines)) - 1 != json.loads(control.read_bytes())["records"])
