import os

import pytest

from lab import Store

# Set by `make test-services`: the object stores that every test with a store then runs on, such as "s3 az".
SERVICES = os.environ.get("LAB_SERVICES", "").split()


def pytest_generate_tests(metafunc):
    if SERVICES and "location" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("embedded"):
        metafunc.parametrize("location", SERVICES, indirect=True)


@pytest.fixture(scope="session")
def services():
    if not SERVICES:
        pytest.skip("needs the services: make test-services")
    from lab.notebooks.services import Services

    with Services() as started:
        yield started


@pytest.fixture
def location(request, tmp_path):
    if not hasattr(request, "param"):
        return tmp_path / "store"
    return request.getfixturevalue("services").location(request.param)


@pytest.fixture
def store(location):
    return Store(location)
