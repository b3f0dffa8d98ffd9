"""The step that writes an in-toto statement with SLSA v1 provenance. It holds no time, path or host."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any
from urllib.parse import quote

from modelbuild.api import Context
from modelbuild_rules.bundle.steps import BundleArguments
from modelbuild_rules.shared.sha256 import sha256_of


def attest(context: Context) -> None:
    args = BundleArguments.of(context)
    name, labels = args.name, args.targets
    (archive,) = context.input("archive").iterdir()
    targets: dict[str, Any] = {}
    for label in labels:
        targets |= json.loads(context.input(label).read_bytes())

    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": archive.name, "digest": {"sha256": sha256_of(archive)}}],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:modelbuild:bundle:v1",
                "externalParameters": {
                    "targets": labels,
                    "declarations": {
                        label: {"rule": t["rule"], **t["attributes"]} for label, t in targets.items()
                    },
                    "environment": context.env,
                },
                "resolvedDependencies": _dependencies(targets),
            },
            "runDetails": {
                "builder": {
                    "id": "urn:modelbuild:builder",
                    "version": {"modelbuild": metadata.version("modelbuild")},
                },
                "byproducts": [_result(label, targets[label]) for label in sorted(targets)],
            },
        },
    }
    text = json.dumps(statement, indent=2, sort_keys=True)
    (context.out / f"{name}.intoto.json").write_text(text + "\n", encoding="ascii")


def _dependencies(targets: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Resource descriptors of every source file, pinned revision and tool."""

    def merged(field: str) -> list[tuple[str, str]]:
        return sorted({item for target in targets.values() for item in target[field].items()})

    return [
        *({"name": path, "digest": _digest_set(digest)} for path, digest in merged("sources")),
        *({"name": name, "digest": {"gitCommit": commit}} for name, commit in merged("pins")),
        *({"name": name, "uri": f"pkg:pypi/{name}@{quote(version)}"} for name, version in merged("tools")),
    ]


def _result(label: str, target: Mapping[str, Any]) -> dict[str, Any]:
    files = {name: _digest_set(digest) for name, digest in target["files"].items()}
    return {
        "name": label,
        "uri": f"urn:modelbuild:target:{quote(label)}",
        "annotations": {"files": files, "checks": target["metrics"]},
    }


def _digest_set(digest: str) -> dict[str, str]:
    algorithm, _, value = digest.partition(":")
    return {algorithm: value}
