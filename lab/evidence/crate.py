"""A pack as RO-Crate metadata, after the Process Run Crate profile: one CreateAction for each notebook that ran."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from lab.evidence.model import MEDIA_TYPES, NotebookRun, PackManifest

PROFILE = "https://w3id.org/ro/wfrun/process/0.5"


def describe(manifest: PackManifest, hashes: Mapping[str, str]) -> dict[str, Any]:
    files = [
        {"@id": name, "@type": "File", "name": name, "sha256": digest}
        | {"encodingFormat": MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")}
        for name, digest in hashes.items()
        if name != "ro-crate-metadata.json"
    ]
    runs = [run for run in manifest.runs if run.started]
    graph: list[Mapping[str, Any]] = [
        {
            "@id": "ro-crate-metadata.json",
            "@type": "CreativeWork",
            "conformsTo": _link("https://w3id.org/ro/crate/1.1"),
            "about": _link("./"),
        },
        {
            "@id": "./",
            "@type": "Dataset",
            "conformsTo": _link(PROFILE),
            "name": f"Evidence pack {manifest.id}",
            "description": "Executed notebooks, their raw observations, and the verdicts derived from those.",
            "datePublished": manifest.ended,
            "license": "Whoever publishes this pack sets its terms.",
            "hasPart": [_link(file["@id"]) for file in files],
            "mentions": [_link(f"#run/{run.name}") for run in runs],
        },
        {"@id": PROFILE, "@type": "CreativeWork", "name": "Process Run Crate", "version": "0.5"},
        *files,
    ]
    version = manifest.code.version + (f"+{manifest.code.commit}" if manifest.code.commit else "")
    for notebook in dict.fromkeys(run.notebook for run in runs):
        name = f"lab notebook {notebook}"
        graph.append({"@id": f"#notebook/{notebook}", "@type": "SoftwareSourceCode", "name": name, "version": version})
    for run in runs:
        graph += _action(run, [name for name in hashes if name.startswith(f"{run.name}/")])
    context = ["https://w3id.org/ro/crate/1.1/context", "https://w3id.org/ro/terms/workflow-run/context"]
    return {"@context": context, "@graph": graph}


def _action(run: NotebookRun, results: list[str]) -> list[dict[str, Any]]:
    parameters = [
        {"@id": f"#run/{run.name}/{name}", "@type": "PropertyValue", "name": name}
        | {"value": value if isinstance(value, str) else json.dumps(value)}
        for name, value in run.parameters.items()
    ]
    action = {
        "@id": f"#run/{run.name}",
        "@type": "CreateAction",
        "name": f"Run of the notebook {run.notebook}",
        "description": f"Executed in a fresh kernel; its claims are in {run.name}/experiment.json.",
        "instrument": _link(f"#notebook/{run.notebook}"),
        "startTime": run.started,
        "endTime": run.ended,
        "object": [_link(parameter["@id"]) for parameter in parameters],
        "result": [_link(name) for name in results],
        "actionStatus": f"http://schema.org/{'Failed' if run.error else 'Completed'}ActionStatus",
    }
    return [action | ({"error": run.error} if run.error else {}), *parameters]


def _link(id: str) -> dict[str, str]:
    return {"@id": id}
