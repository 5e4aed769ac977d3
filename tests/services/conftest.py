import pytest

from lab.trials.corpus import Corpus


@pytest.fixture(params=["s3", "az"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def client(services):
    from lab.notebooks.services import dask

    with dask(2) as started:
        yield started


@pytest.fixture
def corpus(tmp_path):
    """A contract's path, and three files with repeated, conflicting and invalid records."""
    made = Corpus(300, files=3, accounts=3, duplicates=0.1, conflicts=0.02, invalid=0.02)
    (tmp_path / "feed.toml").write_text(made.contract(max_invalid="50%"))
    return tmp_path / "feed.toml", made.write(tmp_path / "corpus").paths
