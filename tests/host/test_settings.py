"""Where settings come from, and what is said when one is wrong."""

from pathlib import Path

import click
import pytest

import tenure
from tenure.cli import main
from tenure.extensions.broker.policy import read_policy
from tenure.host.settings import DEFAULTS, env_example, load_settings
from tests.conftest import ROOT


def test_the_defaults_are_those_that_are_documented():
    expected = {
        "home": Path(".tenure"),
        "policy": "queue",
        "queue_max": 32,
        "max_active": 500,
        "approvals": "ask",
        "cancel_timeout": 10,
        "shutdown_timeout": 30,
        "lease_ttl": 30,
        "retention": None,
        "frame_max_bytes": 2**20,
        "recovery_strict": False,
    }
    assert vars(load_settings()).items() >= expected.items()


def test_a_keyword_beats_the_environment_which_beats_dotenv_which_beats_toml(monkeypatch):
    Path("tenure.toml").write_text("queue_max = 1\nmax_active = 1")
    assert load_settings().queue_max == 1
    Path(".env").write_text("TENURE_QUEUE_MAX=2")
    assert load_settings().queue_max == 2
    monkeypatch.setenv("TENURE_QUEUE_MAX", "3")
    assert load_settings({"queue_max": None}).queue_max == 3
    settings = load_settings({"queue_max": 4})
    assert (settings.queue_max, settings.max_active) == (4, 1)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        (".env", b"\xef\xbb\xbfTENURE_QUEUE_MAX=7\r\nTENURE_POLICY=reject\r\n"),
        (".env", b"# Ours\n\nexport TENURE_QUEUE_MAX = 7  # few\nTENURE_POLICY='reject'"),
        (".env", b'TENURE_QUEUE_MAX="7"\ntenure_policy=reject \nTENURE_HOME=\n'),
        (".env", b"OTHER_APP=1\nnot a setting\nTENURE_QUEUE_MAX=7\nTENURE_POLICY=reject"),
        ("tenure.toml", b'\xef\xbb\xbfqueue_max = 7\r\npolicy = "reject"\r\n'),
        ("tenure.toml", b"# Ours\n  queue_max='7'  # few\npolicy='reject'"),
    ],
)
def test_a_file_is_read_as_people_save_it(name, saved):
    Path(name).write_bytes(saved)
    settings = load_settings()
    assert (settings.queue_max, settings.policy, settings.home) == (7, "reject", Path(".tenure"))


@pytest.mark.parametrize(
    ("name", "saved", "told"),
    [
        ("tenure.toml", b"queue_mx = 7", r"'queue_mx'.*tenure\.toml.*'queue_max'"),
        ("tenure.toml", b"queue_max = 0", r"'queue_max'.*tenure\.toml"),
        ("tenure.toml", b"\npolicy = reject", r"tenure\.toml.*line 2"),
        ("tenure.toml", "queue_max = 7".encode("utf-16"), r"tenure\.toml.*UTF-8"),
        ("tenure.toml", b"home = 7", r"'home'.*is not valid: it is not a path\."),
        (".env", b"TENURE_POLICY=later", r"'policy'.*\.env.*'coalesce'"),
        (".env", b"TENURE_CANCEL_TIMEOUT=10s", r"'cancel_timeout'.*Seconds"),
        (".env", b"TENURE_CANCEL_TIMEOUT=nan", r"'cancel_timeout'"),
        (".env", b"TENURE_QUEUE_MAX: 7", r"\.env.*line 1.*TENURE_KEY=value"),
        (".env", "TENURE_QUEUE_MAX=7".encode("utf-16"), r"\.env.*UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_the_way_out(name, saved, told):
    Path(name).write_bytes(saved)
    with pytest.raises(tenure.CannotStart, match=told):
        load_settings()


def test_an_unknown_variable_stops_the_start(monkeypatch):
    monkeypatch.setenv("TENURE_QUEUE", "7")
    with pytest.raises(tenure.CannotStart, match=r"'queue'.*environment"):
        load_settings()


def test_the_env_example_is_current():
    assert (ROOT / ".env.example").read_text() == env_example()


def test_the_env_example_gives_the_defaults_when_it_is_uncommented():
    defaults = load_settings()
    Path(".env").write_text(env_example().replace("# TENURE_", "TENURE_"))
    assert load_settings() == defaults


def test_a_default_that_is_given_gives_the_same_settings_to_the_letter():
    given = {key: value for key, value in DEFAULTS.items() if value is not None}
    assert repr(vars(load_settings(given))) == repr(vars(load_settings({})))


def test_a_choice_is_read_whatever_its_case(monkeypatch):
    Path("tenure.toml").write_text('policy = "Coalesce"')
    monkeypatch.setenv("TENURE_APPROVALS", "DENY")
    settings = load_settings({"backend": " Local"})
    assert (settings.policy, settings.approvals, settings.backend) == ("coalesce", "deny", "local")
    with pytest.raises(tenure.CannotStart, match="'queue', 'reject'"):
        load_settings({"policy": "Merge"})


def test_a_choice_in_the_policy_file_is_read_whatever_its_case():
    Path("policy.toml").write_text(
        'deny = [{operation = "Run"}]\ncredentials.store = "File"\n'
        'resources.bank = {url = "https://bank.test", guarantees = ["Lookup"]}'
    )
    policy = read_policy(Path())
    assert (policy.deny[0].operation, policy.credentials.store) == (["run"], "file")
    assert policy.resources["bank"].guarantees == ["lookup"]


def test_every_choice_of_every_command_is_read_whatever_its_case():
    def choices(command):
        yield from (each for each in command.params if isinstance(each.type, click.Choice))
        if isinstance(command, click.Group):
            context = click.Context(command)
            for name in command.list_commands(context):
                yield from choices(command.get_command(context, name))

    found = list(choices(main.tenure))
    assert {"policy", "verdict", "role", "operation"} <= {each.name for each in found}
    for each in found:
        for choice in each.type.choices:
            assert each.type.convert(choice.swapcase(), each, None) == choice, each.name
