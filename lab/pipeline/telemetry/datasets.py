"""What a run read and wrote, as OpenLineage datasets with their facets."""

import os
from collections.abc import Iterable, Mapping
from importlib.metadata import version as release

import polars as pl
from openlineage.client.event_v2 import InputDataset, OutputDataset
from openlineage.client.facet_v2 import DatasetFacet, InputDatasetFacet, OutputDatasetFacet
from openlineage.client.facet_v2 import column_lineage_dataset as lineage
from openlineage.client.facet_v2 import data_quality_assertions_dataset as assertions
from openlineage.client.facet_v2 import data_quality_metrics_input_dataset as metrics
from openlineage.client.generated.dataset_version_dataset import DatasetVersionDatasetFacet
from openlineage.client.generated.input_statistics_input_dataset import InputStatisticsInputDatasetFacet
from openlineage.client.generated.output_statistics_output_dataset import OutputStatisticsOutputDatasetFacet
from openlineage.client.generated.schema_dataset import SchemaDatasetFacet, SchemaDatasetFacetFields

from lab.feeds.values import schema as declared_schema
from lab.lineage.transformation import load_transform
from lab.pipeline.context import Context
from lab.pipeline.settling import versions
from lab.store import entries as e
from lab.store import segments

PRODUCER = f"pkg:generic/traceable-lab@{release('traceable-lab')}"
SEVERITY = {"hold": "warn", "reject": "error"}


def namespace() -> str:
    return os.environ.get("OPENLINEAGE_NAMESPACE") or "lab"


def delivery(context: Context, started: e.Started, decision: e.Decided | None) -> InputDataset:
    """A feed's files are one dataset, and each artifact is a version of it."""
    received = context.state.batches[started.batch].received
    found: dict[str, InputDatasetFacet] = {}
    if decision and decision.reading:
        measured = context.state.readings[decision.reading].measurements
        columns = {name: metrics.ColumnMetrics(nullCount=column.nulls) for name, column in measured.columns.items()}
        # A check's two sides and its message are left out, because they may be sums of records.
        verdicts = [
            assertions.Assertion(check.rule, check.action not in SEVERITY, severity=SEVERITY.get(check.action))
            for check in context.state.batches[started.batch].checks_behind(decision)
        ]
        size = received.size_bytes
        found = {
            "dataQualityMetrics": metrics.DataQualityMetricsInputDatasetFacet(
                columns, measured.records, size, producer=PRODUCER
            ),
            "dataQualityAssertions": assertions.DataQualityAssertionsDatasetFacet(verdicts, producer=PRODUCER),
            "inputStatistics": InputStatisticsInputDatasetFacet(measured.records, size, 1, producer=PRODUCER),
        }
    facets = _facets(received.artifact, declared_schema(context.contract(started.contract)))
    return InputDataset(namespace(), f"{received.feed}.deliveries", found, facets=facets)


def of_versions(context: Context, feed: str, names: Iterable[str], commit: e.Commit) -> list[OutputDataset]:
    """Output versions' records and totals as a commit left them. Row counts are of what that commit wrote."""
    outputs = []
    for name in names:
        declared = context.state.feeds[feed].versions[name].declared
        contract, shape = context.contract(declared.contract), context.shape(declared.shape)
        filled = (entry for entry in commit.entries if isinstance(entry, e.Filled) and entry.version == name)
        parts = [part for entry in filled for part in entry.parts]

        schema = shape.drop("_record", "_line").schema
        origins = {column: [column] for column in schema}
        if contract.transform and contract.transform.source:
            origins = load_transform(contract.transform.source).columns(pl.Schema(declared_schema(contract)))
        rows = sum(p.counts.accepted if p.outputs is None else _rows(context, *p.outputs) for p in parts)
        records, facets = f"{feed}.{name}.records", _facets(commit.number, schema)
        outputs.append(_output(records, rows, facets | _made_from(f"{feed}.deliveries", origins)))

        if contract.totals and (totals := versions.totals_of(shape, contract)) is not None:
            origins = {column: [column] for column in contract.totals.by} | {"total": [contract.totals.sum]}
            if contract.totals.period:
                origins["period"] = [contract.totals.period.column]
            rows, facets = _rows(context, *(p.totals for p in parts if p.totals)), _facets(commit.number, totals.schema)
            outputs.append(_output(f"{feed}.{name}.totals", rows, facets | _made_from(records, origins)))
    return outputs


def calculated(context: Context, entry: e.Calculated) -> tuple[list[InputDataset], list[OutputDataset]]:
    names = dict.fromkeys(f"{used.feed}.{used.version}.records" for used in entry.inputs.values())
    outputs = []
    for key, file in entry.payloads.items():
        if key.startswith("output/"):
            facets = _facets(entry.id, segments.scan(context.files, file).collect_schema())
            outputs.append(_output(entry.name + key.replace("output/", ".", 1), _rows(context, file), facets))
    return [InputDataset(namespace(), name) for name in names], outputs


def _rows(context: Context, *files: str) -> int:
    return sum(segments.scan(context.files, file).select(pl.len()).collect().item() for file in files)


def _facets(label: object, schema: Mapping[str, pl.DataType]) -> dict[str, DatasetFacet]:
    fields = [SchemaDatasetFacetFields(name, str(dtype)) for name, dtype in schema.items()]
    return {
        "schema": SchemaDatasetFacet(fields, producer=PRODUCER),
        "version": DatasetVersionDatasetFacet(str(label), producer=PRODUCER),
    }


def _made_from(source: str, origins: Mapping[str, list[str]]) -> dict[str, DatasetFacet]:
    fields = {
        column: lineage.Fields([lineage.InputField(namespace(), source, field) for field in inputs])
        for column, inputs in origins.items()
    }
    return {"columnLineage": lineage.ColumnLineageDatasetFacet(fields, producer=PRODUCER)}


def _output(name: str, rows: int, facets: dict[str, DatasetFacet]) -> OutputDataset:
    written: OutputDatasetFacet = OutputStatisticsOutputDatasetFacet(rows, producer=PRODUCER)
    return OutputDataset(namespace(), name, {"outputStatistics": written}, facets=facets)
