import pytest

from lab.evidence.scrub import Scrubber


@pytest.fixture
def scrubber(monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setenv("HOME", "/home/Alice Smith")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abcd/efgh+1234")
    monkeypatch.setattr("socket.gethostname", lambda: "ledger7.corp.example")
    return Scrubber()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("File /opt/env/lib/api.py:12, in ingest", "File …/api.py:12, in ingest"),
        ("PosixPath('/tmp/lab-1/store')", "PosixPath('…/store')"),
        ("<td>/srv/in/a.csv</td>", "<td>…/a.csv</td>"),
        ("\x1b[36m/srv/in/a.csv\x1b[0m", "…/a.csv"),
        ("File ~/code/api.py", "File …/api.py"),
        ("/home/Alice Smith/feeds/a.csv", "…/a.csv"),
        ("file:///srv/in/a.csv", "file://…/a.csv"),
        ("sqlite:////srv/in/ledger.db", "sqlite:///…/ledger.db"),
        ("/2026/payroll/a.csv", "…/a.csv"),
        ("alice@ledger7 and ledger7.corp.example", "[user]@[host] and [host]"),
        ("postgresql+psycopg://bob:p/w@db.example:5432/lab", "postgresql+psycopg://[hidden]/lab"),
        ("amqp://queue.example:5672", "amqp://[hidden]"),
        ("key abcd/efgh+1234, password=opensesame", "key [hidden], password=[hidden]"),
    ],
)
def test_the_machine_is_removed(scrubber, text, kept):
    assert scrubber.text(text) == kept
    assert scrubber.text(kept) == kept


@pytest.mark.parametrize(
    "text", ["01/02/2026", "records/s", "a / b / c", "https://w3id.org/ro/crate", "</td></tr>", "malice", "in/a/b.csv"]
)
def test_other_text_is_left(scrubber, text):
    assert scrubber.text(text) == text
