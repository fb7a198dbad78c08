"""The protocol as an OpenRPC document. `python -m tenure.protocol.schema` prints it."""

from __future__ import annotations

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from tenure.kernel.events import Payload
from tenure.protocol import frames, notifications
from tenure.protocol.methods import METHODS
from tenure.protocol.registry import Method

_SUBSCRIPTION = {
    "name": "subscription",
    "description": "The id of the request that asked for this.",
    "schema": {"type": ["string", "number"]},
    "required": True,
}
_FOR_ANY_CALL = {
    "requestId": "Unique to a call, and the same when it is sent again, so that it acts once.",
    "forTenant": "The tenant that this call acts for, in place of the connection's.",
    "ifSession": "A change is refused unless the session's snapshot still has these values.",
    "traceparent": "The caller's W3C trace context.",
}
_NOT_STRINGS = {"ifSession": "object"}


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).lstrip("_")


def document() -> Payload:
    ours, kinds = METHODS.values(), notifications.NOTIFICATIONS
    inputs: list[Any] = [(m.params, "validation", m.params) for m in ours]
    inputs += [(s.adapter, "serialization", s.adapter) for s in (*(m.result for m in ours), *kinds)]
    found, rest = TypeAdapter.json_schemas(
        inputs, ref_template="#/components/schemas/{model}", schema_generator=_Plain
    )
    schemas, shared = {adapter: schema for (adapter, _), schema in found.items()}, rest["$defs"]

    def members(adapter: TypeAdapter[Any]) -> list[Payload]:
        name = schemas[adapter]["$ref"].rpartition("/")[2]
        whole = shared[name] if name == notifications.Envelope.__name__ else shared.pop(name)
        return [
            {"name": name, "schema": schema, "required": name in whole.get("required", ())}
            for name, schema in whole["properties"].items()
        ]

    def described(method: Method[..., Any]) -> Payload:
        return {
            "name": method.name,
            "summary": method.summary,
            "x-role": method.role,
            "x-reach": method.reach,
            "x-end-users": method.end_users,
            "x-resend": method.resend,
            "paramStructure": "by-name",
            "params": members(method.params)
            + [{"$ref": f"#/components/contentDescriptors/{name}"} for name in _FOR_ANY_CALL],
            "result": {"name": "result", "schema": schemas[method.result.adapter]},
        }

    return {
        "openrpc": "1.3.2",
        "info": {"title": "Tenure", "version": frames.VERSION},
        "methods": [described(method) for method in ours],
        "x-notifications": [
            {"name": n.name, "summary": n.summary, "params": [_SUBSCRIPTION, *members(n.adapter)]}
            for n in kinds
        ],
        "components": {
            "schemas": shared,
            "contentDescriptors": {
                name: {
                    "name": name,
                    "description": text,
                    "schema": {"type": _NOT_STRINGS.get(name, "string")},
                }
                for name, text in _FOR_ANY_CALL.items()
            },
        },
    }


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
