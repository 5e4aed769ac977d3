import os
from tempfile import TemporaryDirectory

import pytest


def pytest_configure(config: pytest.Config) -> None:
    """A notebook under nbval writes a pack like any other, and those do not belong in evidence/."""
    packs = TemporaryDirectory(prefix="lab-packs-")
    config.add_cleanup(packs.cleanup)
    os.environ["LAB_EVIDENCE"] = packs.name
