"""Finds the variants that a contract suite runs on: one module each, in one package."""

import importlib
import pkgutil

import pytest


def variants(package, member, *, one_worker_each=False):
    """Parameters for a fixture: `member` of each module that has one, named by the module.

    With `one_worker_each`, a variant's tests stay on one xdist worker, so it is set up once.
    """
    names = [found.name for found in pkgutil.iter_modules(package.__path__)]
    modules = {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}
    return [
        pytest.param(
            getattr(module, member),
            id=name,
            marks=[pytest.mark.xdist_group(name)] if one_worker_each else [],
        )
        for name, module in modules.items()
        if hasattr(module, member)
    ]
