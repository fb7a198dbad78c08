"""What goes from a gateway's folder to the nodes, when its paths are not spelt plainly."""

import pickle
import sys

import pytest
from pathspec import GitIgnoreSpec

from tenure.host.ray.gateway import Shards
from tenure.host.settings import load_settings
from tenure.kernel.errors import CannotStart


@pytest.fixture
def link(tmp_path, monkeypatch):
    """A link to the current folder, as a deploy makes to its release."""
    (tmp_path / "release" / "src").mkdir(parents=True)
    (tmp_path / "current").symlink_to("release")
    monkeypatch.chdir(tmp_path / "current")
    return tmp_path / "current"


def config(**settings):
    usual = {"store": "postgresql://", "backend": "ray", "ray_address": "127.0.0.1:1"}
    shards = Shards({}, load_settings(usual | settings), None, None, takes_tool_calls=False)
    return shards._config("gateway", usual["ray_address"])


def sent(*names, **settings):
    excluded = GitIgnoreSpec.from_lines(config(**settings).runtime_env["excludes"])
    return [name for name in names if not excluded.match_file(name)]


@pytest.mark.parametrize("path", ["{link}/url", "src/../url", "../current/url"])
def test_a_secret_stays_behind_however_its_path_is_spelt(link, path):
    assert sent("app.py", "url", store=f"file:{path.format(link=link)}") == ["app.py"]


def test_a_secret_stays_behind_and_so_does_the_link_to_it(link):
    (link / "url").symlink_to("url[1]")
    assert sent("url", "url[1]", "url1", store="file:url") == ["url1"]


def test_blobs_and_archives_stay_behind(link):
    assert sent("app.py", "large/a", "old/b", blobs="large", archives="old") == ["app.py"]


def test_code_that_was_imported_through_a_link_is_found_on_the_nodes(link, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(link / "src")])
    assert pickle.loads(config().opener).__self__.path == ["src"]


def test_a_user_s_home_is_not_sent_when_it_is_named_by_a_link(link, monkeypatch):
    monkeypatch.setenv("HOME", str(link))
    with pytest.raises(CannotStart, match="far more than an agent"):
        config()
