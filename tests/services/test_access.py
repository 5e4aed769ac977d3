import os
import re
import traceback
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qs, quote

import pytest

from lab import Store, StoreError
from lab.cli import main

MANUAL = Path(__file__).parents[2] / "docs" / "cluster.md"
JANUARY = {"period": "2026-01"}


def schema_of(location):
    return re.search(r"schema=(\w+)", location)[1]


@pytest.fixture
def reader(services, corpus, monkeypatch):
    """A filled store, and its URL for the manual's read-only role."""
    owner = Store(services.location("az"))
    owner.ingest(corpus[0], corpus[1][0])
    schema = schema_of(owner.location)
    grants = re.search(r"```sql\n(.*?)```", MANUAL.read_text(), re.S)[1]
    services.sql(grants.replace("SCHEMA lab", f"SCHEMA {schema}").replace("lab_reader", f"r{schema}"))
    services.sql(f"ALTER ROLE r{schema} PASSWORD '{os.environ['PGPASSWORD']}'")
    return owner, owner.location.replace("//lab@", f"//r{schema}@")


def test_the_read_only_role_explains_and_cannot_write(services, reader, corpus, monkeypatch):
    owner, location = reader
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", services.signature("rl"))
    store, before = Store(location), owner.commit
    answer = store.explain("adjustments", JANUARY, raw=True, prove=True)
    assert answer.proved and answer.records.equals(owner.explain("adjustments", JANUARY, raw=True).records)
    assert store.check().is_empty() and store.sql("FROM totals").height

    batch, who = store.batches("adjustments")["batch"].item(), {"actor": "a", "reason": "r"}
    with pytest.raises(StoreError, match="object store") as refusal:
        store.ingest(corpus[0], corpus[1][1])
    signature = parse_qs(os.environ["AZURE_STORAGE_SAS_TOKEN"])["sig"][0]
    shown = "".join(traceback.format_exception(refusal.value))
    assert signature not in shown and quote(signature, safe="") not in shown
    for write in (lambda: store.withdraw(batch, **who), lambda: store.queue().send("job")):
        with pytest.raises(StoreError, match="refused this role"):
            write()
    assert owner.commit == before and owner.check().is_empty() and owner.orphans().is_empty()


def test_no_credential_reaches_the_ledger_or_the_output(services, kind, corpus, capsys, caplog, monkeypatch):
    names = ("PGPASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
    secrets = [os.environ[name] for name in names]
    plain, broker = services.location(kind), services.broker()
    location = plain.replace("//lab@", f"//lab:{secrets[0]}@")
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("LAB_STORE", location)
    caplog.set_level("INFO")
    assert main(["submit", str(corpus[0]), str(corpus[1][0])]) == 0
    assert main(["worker", "--once", "--broker", broker]) == 0
    assert main(["copy", location]) == 0
    assert main(["worker", "--once", "--broker", broker.replace("@", "wrong@")]) == 2
    assert main(["check", "--store", location.replace("@", "wrong@")]) == 2
    monkeypatch.setenv("PGPASSWORD", secrets[0])
    kept = [services.sql(f"SELECT * FROM {schema_of(plain)}.{table}") for table in ("commits", "home")]
    shown = capsys.readouterr()
    assert "password authentication failed" in shown.err and "the broker at" in shown.err
    assert [secret for secret in secrets if secret in f"{kept}{shown}{caplog.text}"] == []
    assert Store(location).location == Store(plain).location


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda url: url.replace("//lab@", "//lab:hunter@2@"), "PGPASSWORD"),
        (lambda url: url.replace("az://", "az://key:hunter%40"), "come from the environment"),
        (lambda url: url + "&password=hunter@127.0.0.1", "PGPASSWORD"),
        (lambda url: url + "%3Fsig%3Dhunter", "come from the environment"),
        (lambda url: url.replace("schema=", "schema=No;"), "schema's name"),
        (lambda url: url.partition("&")[0], "files=s3://"),
        (lambda url: url.replace("postgresql", "mssql"), "folder or a postgresql"),
    ],
)
def test_a_wrong_url_is_refused_without_being_repeated(services, change, said):
    with pytest.raises(StoreError, match=said) as refusal:
        Store(change(services.location()))
    assert "hunter" not in str(refusal.value)


def test_the_files_are_named_once(services, corpus):
    location = services.location()
    Store(location).ingest(corpus[0], corpus[1][0])
    assert Store(location.partition("&")[0], create=False).check().is_empty()
    with pytest.raises(StoreError, match="keeps its files in"):
        Store(location + "-elsewhere")


def test_a_servers_defaults_weaken_nothing(services):
    options = quote("-c synchronous_commit=off -c default_transaction_isolation=serializable")
    with Store(f"{services.location()}&options={options}").context.ledger.database.transaction() as execute:
        found = [execute(f"SHOW {s}").scalar() for s in ("synchronous_commit", "transaction_isolation")]
    assert found == ["on", "read committed"]


def test_a_serialization_failure_is_retried(services, corpus):
    store = Store(services.location())
    schema = schema_of(store.location)
    services.sql(f"""
        SET search_path = {schema};
        CREATE SEQUENCE tries;
        CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN IF nextval(''{schema}.tries'') % 2 = 1 THEN RAISE serialization_failure; END IF; RETURN NEW; END';
        CREATE TRIGGER clash BEFORE INSERT ON commits FOR EACH ROW EXECUTE FUNCTION clash()
    """)
    assert store.ingest(corpus[0], corpus[1][0]).status == "applied"
    assert services.sql(f"SELECT last_value FROM {schema}.tries") == [(2 * store.commit,)]


def test_two_stores_behind_one_pooled_session_stay_apart(services, corpus):
    (contract, paths), port = corpus, services.server("pgbouncer").port
    stores = [Store(services.location("s3", port=port)) for _ in range(2)]
    for turn, path in enumerate(paths):
        stores[turn % 2].ingest(contract, path)
    for store, own in zip(stores, (paths[::2], paths[1::2]), strict=True):
        assert store.sweep(older_than=timedelta(0)) == 0
        direct = Store(store.location.replace(f":{port}/", f":{services.ports['postgres']}/"))
        assert direct.batches("adjustments")["file"].to_list() == [path.name for path in own]
        assert direct.check().is_empty()
