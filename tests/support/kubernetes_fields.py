"""Makes the table of Kubernetes' fields from what its API server publishes. As root, this writes it anew:

python -m tests.support.kubernetes_fields
"""

import json
import tempfile
from pathlib import Path

import yaml

from tests.support.kubernetes import api_server

TABLE = Path(__file__).parents[2] / "entrypoint/render/kubernetes/core.yaml"
_HEADER = "# Do not edit. `python -m tests.support.kubernetes_fields` writes this from Kubernetes' API server.\n"
_ROOTS = ("ObjectMeta", "PodSpec", "Service", "NetworkPolicySpec")
_SCALARS = {"Quantity": "quantity", "IntOrString": "port or name", "Time": "text"}
_BITS = {"int32": 31, "int64": 63}


def table_text(server):
    schemas = {}
    for group in ("api/v1", "apis/networking.k8s.io/v1"):
        published = json.loads(server.get(f"/openapi/v3/{group}"))["components"]["schemas"]
        schemas |= {name.rpartition(".")[2]: schema for name, schema in published.items()}
    table = {}
    for root in _ROOTS:
        _add_object(root, schemas, table)
    return _HEADER + yaml.safe_dump(table, width=1000)


def _add_object(name, schemas, table):
    if name in table:
        return
    table[name] = {}
    for key, field in schemas[name].get("properties", {}).items():
        required = "required " if key in schemas[name].get("required", []) else ""
        table[name][key] = required + _kind(field, schemas, table)


def _kind(field, schemas, table):
    reference = field.get("allOf", [field])[0].get("$ref")
    if reference:
        name = reference.rpartition(".")[2]
        if name in _SCALARS:
            return _SCALARS[name]
        _add_object(name, schemas, table)
        return name
    if "enum" in field:
        return "one of " + ", ".join(filter(None, field["enum"]))
    if field["type"] == "array":
        return "list of " + _kind(field["items"], schemas, table)
    if field["type"] == "object":
        return "map of text to " + _kind(field["additionalProperties"], schemas, table)
    if field["type"] == "integer":
        bound = 2 ** _BITS[field["format"]]
        return f"{-bound} to {bound - 1}"
    return {"string": "text", "boolean": "boolean"}[field["type"]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, api_server(Path(folder)) as server:
        TABLE.write_text(table_text(server))
