"""The pytest plugin, which pytest finds by itself once Tenure is installed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import pytest

from tenure.host.apps import App
from tenure.testing.runtime import ThrowawayRuntime, throwaway


@pytest.fixture
def tenure_runtime(
    tmp_path_factory: pytest.TempPathFactory,
) -> Callable[..., AbstractAsyncContextManager[ThrowawayRuntime]]:
    """Opens throwaway runtimes: `async with tenure_runtime(agent, **settings) as runtime`.

    Their homes are among pytest's temporary folders, where `tenure show` can read them afterwards.
    """

    def open(agent: App | str, **settings: Any) -> AbstractAsyncContextManager[ThrowawayRuntime]:
        settings.setdefault("home", tmp_path_factory.mktemp("tenure"))
        return throwaway(agent, **settings)

    return open
