"""Writing the pack of a value."""

from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from lab import Calculation, LabError, Refused, View, Where, write_recipe
from lab.evidence import pack
from lab.evidence.value.checking import DESCRIPTION, ROWS, Checked, derived, shown
from lab.evidence.value.pages import FORMAT, ValuePack


def write(folder: Path, subject: View | Calculation, where: Where, output: str | None = None) -> Checked:
    """Derive the value as its reader will, and only then give the pack its name. `folder` must not exist."""
    if folder.exists():
        raise LabError(f"{folder} exists already; name a new folder for the pack")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".lab-") as scratch:
        (root := Path(scratch, "pack")).mkdir()  # which, unlike the folder around it, follows the umask
        recipe, rows = write_recipe(root, subject, where, output)
        rows.write_parquet(root / ROWS)
        value = ValuePack(**msgspec.structs.asdict(recipe), format=FORMAT, rows=shown(rows))
        checked = derived(root, value)
        if checked.problems:
            raise Refused(f"no pack was written, as it would not verify: {checked.problems[0]}")
        for name, content in (checked.pages | {DESCRIPTION: msgspec.json.format(msgspec.json.encode(value))}).items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_bytes(content)
        pack.write_sums(root)
        root.rename(folder)
    return checked
