"""Finds what a node's or a tool's code can reach by name: graphs, tools, tasks and middleware."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel.protocol import PregelProtocol

OBJECTS_MAX = 5_000
ITEMS_MAX = 1_000

_FRAMEWORKS = ("langchain", "langgraph", "langsmith")
_LIBRARIES = {*sys.stdlib_module_names, "anthropic", "httpx", "httpx2", "openai", "tenure"}
_ENDS = (PregelProtocol, BaseTool, ToolNode, BaseLanguageModel, type, ModuleType)


def reachable(root: object) -> Iterator[Any]:
    """All that `root` refers to, nearest first, up to graphs, tools and models. It runs no code."""
    seen, unvisited = {id(root): root}, deque([root])
    while unvisited:
        yield (each := unvisited.popleft())
        if each is root or not isinstance(each, _ENDS):
            for part in islice(_parts(each), ITEMS_MAX):
                is_new = id(part) not in seen and not isinstance(part, str | int | float | None)
                if is_new and len(seen) < OBJECTS_MAX:
                    seen[id(part)] = part
                    unvisited.append(part)


def is_frameworks(value: object) -> bool:
    return _package(value).startswith(_FRAMEWORKS)


def closed_over(fn: object) -> dict[str, Any]:
    found = {}
    if isinstance(fn, FunctionType):
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    return found


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return list(islice(dict.values(value), ITEMS_MAX))
    if type(value) in (list, tuple, set, frozenset):
        return list(islice(value, ITEMS_MAX))
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        package = str(value.__globals__.get("__name__")).partition(".")[0]
        is_own = package not in _LIBRARIES and not package.startswith(_FRAMEWORKS)
        named = map(value.__globals__.get, _names(value.__code__)) if is_own else ()
        return *closed_over(value).values(), value.__defaults__, *named
    kind = type(value)
    if _package(kind) in _LIBRARIES and not isinstance(value, Runnable):
        return ()
    methods = () if is_frameworks(kind) else vars(kind).values()
    own = getattr(value, "__dict__", {}).values()
    return *own, *(each for each in methods if isinstance(each, FunctionType))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
