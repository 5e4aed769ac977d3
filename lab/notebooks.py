"""The notebooks' folder as a package, so that `lab.notebooks.services` is the module services.py beside them."""

from pathlib import Path

# A wheel carries the notebooks inside the package; a checkout has them beside it.
_IN_A_WHEEL = Path(__file__).resolve().with_suffix("")
FOLDER = _IN_A_WHEEL if _IN_A_WHEEL.is_dir() else _IN_A_WHEEL.parents[1] / "notebooks"

__path__ = [str(FOLDER)]
