import os
import shutil
from tempfile import TemporaryDirectory

import pytest


def pytest_configure(config):
    """A notebook under nbval writes a pack like any other, and those do not belong in evidence/."""
    packs = TemporaryDirectory(prefix="lab-packs-")
    config.add_cleanup(packs.cleanup)
    os.environ["LAB_EVIDENCE"] = packs.name


@pytest.fixture
def page():
    """A tab of the chromium on PATH, headless. A machine without one skips the test, except in CI."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()
