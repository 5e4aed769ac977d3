import json
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import lab
from lab.pipeline import ingest, telemetry
from lab.pipeline.telemetry import runs

CONTRACT = """
name = "pay"
key = ["id"]
[columns]
id = { type = "integer" }
account = { type = "text" }
amount = { type = "decimal", scale = 2 }
[totals]
by = ["account"]
sum = "amount"
"""
NET = "[transform]\nsource = '''\ndef transform(records):\n    return records.map('net', net=pl.col('amount') * 2)'''"
PRIVATE = ("ACME-SECRET", "4321.87", "payroll")


class Killed(BaseException):
    """Like a signal, it gives the attempt no chance to record its end."""


@pytest.fixture
def store(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "OPENLINEAGE"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pay.toml").write_text(CONTRACT)
    (tmp_path / "payroll.csv").write_text("id,account,amount\n1,ACME-SECRET,4321.87\n2,ACME-SECRET,0\n")
    return lab.Store("store")


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


@pytest.fixture
def events(store, tmp_path, monkeypatch):
    log = tmp_path / "events.jsonl"
    transport = {"type": "file", "log_file_path": str(log), "append": True}
    (tmp_path / "lineage.yml").write_text(json.dumps({"transport": transport}))
    monkeypatch.setenv("OPENLINEAGE_CONFIG", str(tmp_path / "lineage.yml"))
    runs.connection.cache_clear()

    def read():
        assert telemetry.flush(60)
        return [json.loads(line) for line in log.read_text().splitlines()]

    return read


def story(events):
    """Each event's type, with the number of its attempt."""
    tags = ({tag["key"]: tag["value"] for tag in event["run"]["facets"]["tags"]["tags"]} for event in events)
    return [f"{event['eventType']} {tag['attempt'][-1]}" for event, tag in zip(events, tags, strict=True)]


def interrupted(store, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(ingest.Case, "decide", fail)
        store.ingest("pay.toml", "payroll.csv")


def ingest_in_a_process(then="pass", **environment):
    code = f"import sys, lab.cli; status = lab.cli.main(sys.argv[1:]); {then}; sys.exit(status)"
    command = [sys.executable, "-c", code, "ingest", "pay.toml", "payroll.csv", "--store", "store"]
    environment = os.environ | {"no_proxy": "127.0.0.1"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=120)


def test_spans_name_batch_attempt_and_version_at_every_stage(store, spans):
    batch = store.ingest("pay.toml", "payroll.csv").batch
    named = {span.name: span for span in spans()}
    assert list(named) == ["lab.receive", "lab.validate", "lab.apply", "lab.attempt", "lab.ingest"]
    for span in spans():
        assert [span.attributes[f"lab.{id}"] for id in ("batch", "attempt", "output_version")] == [
            batch,
            f"{batch}-1",
            "v1",
        ]
    assert named["lab.apply"].parent.span_id == named["lab.attempt"].context.span_id
    assert (named["lab.attempt"].attributes["lab.outcome"], named["lab.apply"].attributes["lab.accepted"]) == (
        "applied",
        2,
    )


def test_no_report_holds_a_cell_a_total_a_file_name_or_an_error_message(store, spans, events, monkeypatch, tmp_path):
    interrupted(store, monkeypatch, ValueError("cannot use ACME-SECRET"))
    (tmp_path / "control.json").write_text('{"total": "1.00"}')
    held = store.ingest("pay.toml", "payroll.csv", control="control.json")
    store.release(held.batch, actor="ACME-SECRET", reason="ACME-SECRET")
    assert story(events()) == ["START 1", "FAIL 1", "START 2", "COMPLETE 2", "START 3", "COMPLETE 3"]
    assert {span.attributes.get("error.type") for span in spans()} == {None, "ValueError"}
    said = json.dumps(events()) + "".join(span.to_json() for span in spans())
    assert [secret for secret in PRIVATE if secret in said] == []
    quality = events()[3]["inputs"][0]["inputFacets"]["dataQualityAssertions"]["assertions"]
    assert [check["severity"] for check in quality if not check["success"]] == ["warn"]
    assert events()[3]["outputs"] == []


def test_a_completed_run_has_schema_column_lineage_quality_version_and_statistics(store, events):
    outcome = store.ingest(lab.Contract.parse(CONTRACT + NET), "payroll.csv")
    start, complete = events()
    assert start["run"]["runId"] == complete["run"]["runId"]
    (delivery,), (records, totals) = complete["inputs"], complete["outputs"]
    assert delivery["facets"]["version"]["datasetVersion"] == store.batches("pay")["artifact"][0]
    assert delivery["inputFacets"]["dataQualityMetrics"]["rowCount"] == 2
    assert [field["name"] for field in records["facets"]["schema"]["fields"]] == ["id", "account", "amount", "net"]
    assert records["facets"]["version"]["datasetVersion"] == str(outcome.commit)
    assert [out["outputFacets"]["outputStatistics"]["rowCount"] for out in (records, totals)] == [2, 1]
    (net,) = records["facets"]["columnLineage"]["fields"]["net"]["inputFields"]
    (total,) = totals["facets"]["columnLineage"]["fields"]["total"]["inputFields"]
    assert [(f["name"], f["field"]) for f in (net, total)] == [
        ("pay.deliveries", "amount"),
        ("pay.v1.records", "amount"),
    ]


def test_calculations_and_withdrawals_are_runs(store, events):
    batch = store.ingest("pay.toml", "payroll.csv").batch
    store.calculate("big", python="def calculate(pay):\n    return pay.filter('big', pl.col('amount') > 1)")
    store.withdraw(batch, actor="a", reason="r")
    done = [event for event in events() if event["eventType"] == "COMPLETE"]
    assert [event["job"]["name"] for event in done] == ["pay.v1", "big", "pay.withdraw"]
    assert [dataset["name"] for dataset in done[1]["inputs"]] == ["pay.v1.records"]


def test_a_killed_attempt_is_aborted_once_when_a_later_one_has_done_its_work(store, events, monkeypatch):
    interrupted(store, monkeypatch, Killed())
    for _ in range(2):
        lab.Store("store").ingest("pay.toml", "payroll.csv")
    store.recover(older_than=timedelta(0))
    assert story(events()) == ["START 1", "START 2", "ABORT 1", "COMPLETE 2", "START 3", "COMPLETE 3"]
    assert events()[0]["run"]["runId"] == events()[2]["run"]["runId"] != events()[1]["run"]["runId"]


def test_recovery_aborts_killed_attempts_whether_or_not_work_is_owed(store, events, monkeypatch):
    for _ in range(2):
        interrupted(store, monkeypatch, Killed())
        store.recover(older_than=timedelta(0))
        store.work()
    assert story(events()) == ["START 1", "START 2", "ABORT 1", "COMPLETE 2", "START 3", "ABORT 3"]


def test_an_overtaken_attempt_that_was_only_slow_ends_once(store, events, monkeypatch):
    validate = ingest.validate

    def overtaken(*arguments):
        monkeypatch.setattr(ingest, "validate", validate)
        lab.Store("store").ingest("pay.toml", "payroll.csv")
        return validate(*arguments)

    monkeypatch.setattr(ingest, "validate", overtaken)
    assert store.ingest("pay.toml", "payroll.csv").status == "duplicate"
    assert story(events()) == ["START 1", "START 2", "ABORT 1", "COMPLETE 2"]


def test_a_transport_that_cannot_be_made_costs_only_a_warning(store, events, tmp_path, caplog):
    (tmp_path / "lineage.yml").write_text('{"transport": {"type": "file"}}')
    assert store.ingest("pay.toml", "payroll.csv").status == "applied"
    assert "Reports to OpenLineage were lost" in caplog.text


def test_neither_library_is_imported_unless_switched_on(store):
    modules = ingest_in_a_process("print(*sys.modules)").stdout.split()
    assert "lab.pipeline.telemetry" in modules
    assert [name for name in modules if name.startswith(("opentelemetry", "openlineage"))] == []


def test_the_usual_variables_switch_both_on(store):
    posted = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        flush = "lab.pipeline.telemetry.flush(60)"  # a busy machine may need more than the grace at exit
        ingest_in_a_process(flush, OTEL_EXPORTER_OTLP_ENDPOINT=address, OPENLINEAGE_URL=address)
        server.shutdown()
    assert story([json.loads(body) for path, body in posted if path == "/api/v1/lineage"]) == ["START 1", "COMPLETE 1"]
    requests = (ExportTraceServiceRequest.FromString(body) for path, body in posted if path == "/v1/traces")
    assert "lab.attempt" in [s.name for request in requests for s in request.resource_spans[0].scope_spans[0].spans]


@pytest.mark.parametrize("destination", ["refuses", "hangs"])
def test_a_dead_destination_loses_nothing_and_holds_no_process(store, destination):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if destination == "hangs":
            port.listen()
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        # The clients would wait an hour, so a process that waited for them would not end.
        transport = json.dumps({"type": "http", "url": address, "timeout": 3600})
        done = ingest_in_a_process(
            OTEL_EXPORTER_OTLP_ENDPOINT=address, OTEL_EXPORTER_OTLP_TIMEOUT="3600", OPENLINEAGE__TRANSPORT=transport
        )
    assert "OpenTelemetry did not take every report" in done.stderr
    assert "OpenLineage" in done.stderr
    assert store.receipts("pay")["id"].to_list() == [1, 2]
    assert store.check().is_empty()


def test_an_unknown_exporter_is_reported_and_the_known_one_still_works(store):
    done = ingest_in_a_process(OTEL_TRACES_EXPORTER="zipkin, Console")
    assert done.stderr.count("OTEL_TRACES_EXPORTER names 'zipkin'") == 1
    assert '"name": "lab.attempt"' in done.stderr
