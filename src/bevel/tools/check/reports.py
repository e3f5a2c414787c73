"""Findings as files: Bevel's own JSON, and SARIF for code-scanning services."""

from __future__ import annotations

import hashlib
import json
import linecache
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import bevel
from bevel.errors import Location
from bevel.runtime.files import write_output
from bevel.tools.check.findings import KINDS, Finding, Rule

REPORT_VERSION = 1


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    def place(location: Location) -> dict[str, Any]:
        return {"file": location.file, "line": location.line, "column": location.column}

    return {
        "version": REPORT_VERSION,
        "findings": [
            {
                "kind": finding.kind,
                "severity": finding.severity,
                **place(finding.location),
                "kernel": finding.kernel,
                "message": finding.message,
                "notes": finding.notes,
                "hint": finding.hint,
                "count": finding.count,
                "related": [{**place(other.location), "message": other.message} for other in finding.related],
            }
            for finding in findings
        ],
    }


def _repository() -> Path:
    """The one that the command is run in, or else the working folder."""
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git").exists()), Path.cwd())


def _artifact(location: Location) -> dict[str, str]:
    path, root = Path(location.file).resolve(), _repository()
    if not path.is_relative_to(root):
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(path.relative_to(root))), "uriBaseId": "%SRCROOT%"}


def _sarif_place(location: Location) -> dict[str, Any]:
    region = {"startLine": max(location.line, 1), "startColumn": max(location.column, 1)}
    return {"physicalLocation": {"artifactLocation": _artifact(location), "region": region}}


def _fingerprint(finding: Finding) -> str:
    """It stays the same when lines are added elsewhere, or the repository is checked out in another place."""
    at = finding.location
    lines = [" ".join(line.split()) for line in linecache.getlines(at.file)[: at.line]]
    parts = finding.kind, _artifact(at)["uri"], finding.kernel, lines[-1:], lines.count("".join(lines[-1:]))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _sarif_rule(kind: str, rule: Rule) -> dict[str, Any]:
    advice = f"{rule.hint[0].upper()}{rule.hint[1:]}."
    return {
        "id": kind,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": f"{rule.summary} {rule.consequence}"},
        "help": {"text": advice, "markdown": advice},
        "defaultConfiguration": {"level": rule.severity},
    }


def as_sarif(findings: Sequence[Finding]) -> dict[str, Any]:
    def text(*parts: str) -> dict[str, str]:
        escaped = ". ".join(parts).translate({ord(c): f"\\{c}" for c in "\\[]"})  # brackets would make links
        return {"text": escaped}

    results = [
        {
            "ruleId": finding.kind,
            "level": finding.severity,
            "message": text(finding.message, *finding.notes, finding.hint),
            "partialFingerprints": {"bevel/v1": _fingerprint(finding)},
            "occurrenceCount": max(finding.count, 1),
            "locations": [{**_sarif_place(finding.location), "logicalLocations": [{"name": finding.kernel}]}],
            "relatedLocations": [
                {"id": number, **_sarif_place(other.location), "message": text(other.message)}
                for number, other in enumerate(finding.related)
            ],
        }
        for finding in findings
    ]
    own = {x.kind: Rule("error", "The simulator stopped the launch.", x.message, x.hint) for x in findings}
    rules = [_sarif_rule(kind, rule) for kind, rule in (KINDS | own | KINDS).items()]
    tool = {"driver": {"name": "bevel", "version": bevel.__version__, "rules": rules}}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [{"tool": tool, "results": results}]}


def write(path: Path, report: dict[str, Any]) -> None:
    write_output(path, json.dumps(report, indent=2) + "\n")
