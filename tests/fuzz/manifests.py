"""Manifests: one is read, with its schemas, or else refused with `InvalidArgument`.

An input that is a JSON object is first written as TOML, so that changes to its values apply too.
"""

import json
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tenure.extensions.install import scaffold
from tenure.extensions.manifest import MANIFEST, read_manifest
from tenure.extensions.schemas import check_schemas
from tenure.kernel.errors import InvalidArgument
from tests.fuzz.mutation import lines

_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "string", "pattern": "^a{1,2}$"}},
    "$defs": {"a": {"type": "array", "items": {"enum": [1, "x"]}}},
}
_PAY = {
    "aliases": ["p"],
    "timeout": 5,
    "input": {"usd": {"type": "number"}, "note": {"type": "string", "optional": True}},
    "resource": "bank",
    "requires": ["lookup"],
    "spend": {"usd": "usd", "calls": 1},
    "precondition": "look",
    "reconcile": "look",
}
_REMOTE = {
    "url": "https://mcp.example/a",
    "headers": {"Authorization": "Bearer env:A"},
    "oauth": {"issuer": "https://id.example", "resource": "http://127.0.0.1:1/"},
}
_TABLES = [
    {"commands": {"pay": _PAY, "look": {"kind": "read"}}},
    {"commands": {"a": {"input_schema": _SCHEMA, "output": json.dumps(_SCHEMA)}}},
    {"commands": {"a": {"mode": "passthrough", "resource": "r", "credential_env": "A"}}},
    {"mode": "mcp", "server": _REMOTE, "commands": {"a": {"tool": "b"}}},
    {"server": {"lifetime": "call", "env": {"A": "b"}, "secrets": {"B": "env:B"}}},
    {"environment": {"requirements": ["a[b]>=1; python_version>'3'"], "index": False}},
    {"settings": {"region": {"type": "string", "default": "eu"}}},
    {"sandbox": {"read": ["~/a"], "write": ["/a"], "network": ["a.example:1", "[::1]"]}},
]


def seeds():
    documents = [{"name": "a", "version": "1.0rc1", "run": ["a"]} | each for each in _TABLES]
    with TemporaryDirectory() as folder:
        scaffold.create(Path(folder, "hello"))
        yield Path(folder, "hello", MANIFEST).read_bytes()
    for document in documents:
        yield lines([document])
        yield _as_toml(document)


@contextmanager
def fuzzing():
    def feed(data):
        with suppress(ValueError, AttributeError, RecursionError):
            data = _as_toml(json.loads(data))
        Path(folder, MANIFEST).write_bytes(data)
        try:
            check_schemas(manifest := read_manifest(Path(folder)))
        except InvalidArgument as refusal:
            assert MANIFEST in refusal.message and refusal.suggestion
        else:
            assert manifest.model_validate_json(manifest.model_dump_json()).name == manifest.name

    with TemporaryDirectory() as folder:
        yield feed


def _as_toml(document):
    return "\n".join(_pairs(document)).encode()


def _pairs(table):
    return (f"{json.dumps(key)} = {_value(each)}" for key, each in table.items())


def _value(value):
    if isinstance(value, dict):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if value is None:
        return "1979-05-27"  # TOML has no null, but has dates, which JSON lacks.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
