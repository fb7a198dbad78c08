"""A turn that a release left unfinished goes on without waiting for calls that never come."""

import shutil

import pytest

from tenure.turn.replay import replay
from tests.upgrade.case import Ledger
from tests.upgrade.releases import RELEASES, unpack_home
from tests.upgrade.test_turns import finish


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
async def test_a_graphs_replay_needs_no_patience(release, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 3600)
    unpack_home(release / "sqlite-stopped.tar.xz", home := tmp_path / "home")
    ledger = Ledger(shutil.copy(release / "sqlite-stopped.ledger.jsonl", tmp_path / "ledger"))
    errors, _ = await finish(["LangGraphWaiting"], ledger, {"home": home})
    assert errors == {"LangGraphWaiting": None}
