"""A tool's recorded result as its model got it, without what a framework keeps beside that."""

from __future__ import annotations

from tenure.integrations.stops import plain
from tenure.kernel.events import Json


def readable(recorded: Json) -> Json:
    """It reads each framework's form as JSON, since the web app need not have the framework."""
    match value := plain(recorded):
        case {"$pydantic-ai": {"result": {"return_value": result, "kind": "tool-return"}}}:
            return result
        case {"$pydantic-ai": outcome}:
            return outcome.get("result")
        case {"$openai-agents-result": {"guarded": True}}:
            return None  # A guardrail may have kept it from the model.
        case {"$openai-agents-result": result}:
            return result.get("shown")
        case {"$kept": _, "output": output}:
            return readable(output)
        case {"$langgraph": "message", "value": message}:
            return message["data"]["content"]
        case {"$langgraph": "command", "value": {"update": {"messages": [*_, message]}}}:
            return readable(message)
        case [{"$langgraph": _}, *_]:
            return [readable(each) for each in value]
        case {"$langgraph": _} | {"$interrupt": _} | {"$parent_command": _} | {"$openai-agents": _}:
            return None
    return value
