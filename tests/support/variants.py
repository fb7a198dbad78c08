"""Finds the variants that a contract suite runs on: one module each, in one package."""

import importlib
import pkgutil

import pytest


def variants(package, member):
    """Parameters for a fixture: `member` of each module that has one, named by the module."""
    names = [found.name for found in pkgutil.iter_modules(package.__path__)]
    modules = {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}
    return [
        pytest.param(getattr(module, member), id=name)
        for name, module in modules.items()
        if hasattr(module, member)
    ]
