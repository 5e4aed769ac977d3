import pytest

from lab import Store


@pytest.fixture
def location(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(location):
    return Store(location)
