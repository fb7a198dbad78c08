"""Login, refresh and logout against a real provider."""

import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from tenure.extensions.broker.logins import Logins
from tenure.extensions.broker.policy import read_policy
from tenure.kernel.errors import Unauthenticated
from tests.extensions.agents import bench_at
from tests.extensions.support import (
    HERE,
    TENURE,
    environment,
    grants_of,
    is_listening,
    lines,
    printed,
    running,
    set_policy,
)
from tests.support.servers import free_port
from tests.support.waiting import DEADLINE, until

POLICY = """
credentials.store = "file"

[logins.corp]
issuer = "{issuer}"
client_id = "{client}"
scope = "openid charge admin"
lifetime = {lifetime}
endpoints.device_authorization = "{issuer}/device-authorization/"
endpoints.revocation = "{issuer}/revoke_token/"

[resources.bank]
url = "{issuer}/bank"
login = "corp"
scope = "openid charge"
"""


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("provider")
    command = [sys.executable, HERE / "oauth_server.py", port, folder]
    with running(command, stderr=subprocess.DEVNULL) as server:
        until(lambda: server.poll() is not None or is_listening(port))
        yield SimpleNamespace(issuer=f"http://127.0.0.1:{port}/o", folder=folder)


def configure(home, provider, client="browser", lifetime=3600, more=""):
    set_policy(home, POLICY.format(issuer=provider.issuer, client=client, lifetime=lifetime) + more)
    return Logins(home, read_policy(home))


def browse(url, code=None):
    options = {"follow_redirects": True, "timeout": DEADLINE}
    threading.Thread(target=httpx2.get, args=(url,), kwargs=options).start()


def credential(home):
    policy = read_policy(home)
    return Logins(home, policy).credential("bank", policy.resources["bank"])


def works(provider, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.get(f"{provider.issuer}/bank", headers=headers).status_code == 200


def test_a_login_yields_a_narrow_token_until_logout(home, provider):
    logins = configure(home, provider)
    login = logins.log_in("corp", browse, device=False)
    assert login.subject == "corp:alice"

    token = credential(home)

    assert works(provider, token)
    assert json.loads(lines(provider.folder / "refreshes")[-1])["scope"] == "openid charge"
    assert credential(home) == token
    assert logins.current() == {"corp": login}, "a refresh moves neither subject nor expiry"
    assert token not in (home / "extensions" / "logins.json").read_text()

    assert logins.log_out("corp") is None
    assert not works(provider, token)
    assert not list(home.glob("credentials/*"))
    with pytest.raises(Unauthenticated, match="tenure login corp"):
        credential(home)


def test_a_token_that_is_about_to_expire_is_refreshed_once_for_all(home, provider):
    configure(home, provider).log_in("corp", browse, device=False)
    old = credential(home)
    (file,) = home.glob("credentials/*")
    kept = json.loads(json.loads(file.read_text()))
    kept["access"] = {audience: [token, 0] for audience, (token, _) in kept["access"].items()}
    file.write_text(json.dumps(json.dumps(kept)))

    with ThreadPoolExecutor() as pool:
        (new,) = set(pool.map(credential, [home] * 4))

    assert new != old and works(provider, new)


def test_a_refresh_that_lands_after_logout_is_thrown_away(home, provider):
    logins = configure(home, provider)
    logins.log_in("corp", browse, device=False)
    earlier = len(lines(provider.folder / "refreshes"))
    (provider.folder / "hold").touch()
    with ThreadPoolExecutor() as pool:
        refresh = pool.submit(credential, home)
        try:
            (granted,) = until(lambda: lines(provider.folder / "refreshes")[earlier:])
            logins.log_out("corp")
        finally:
            (provider.folder / "hold").unlink()

    assert isinstance(refresh.exception(), Unauthenticated)
    assert not logins.current() and not list(home.glob("credentials/*"))
    assert not works(provider, json.loads(granted)["access_token"])


def test_the_device_flow_waits_for_the_person(home, provider):
    def type_the_code(url, code):
        with httpx2.Client(follow_redirects=True) as browser:
            form = browser.post(url, data={"user_code": code})
            browser.post(form.url, data={"action": "accept"})

    def prompt(url, code):
        threading.Timer(1.2, type_the_code, (url, code)).start()  # after the first poll

    login = configure(home, provider, "device").log_in("corp", prompt, device=True)

    assert login.subject == "corp:alice"
    assert works(provider, credential(home))


def test_a_redirect_with_the_wrong_state_is_ignored(home, provider):
    def meddle_then_browse(url):
        callback = httpx2.URL(url).params["redirect_uri"]
        assert httpx2.get(f"{callback}?code=mine&state=guess").status_code == 400
        browse(url)

    def prompt(url, _):
        threading.Thread(target=meddle_then_browse, args=(url,)).start()

    assert configure(home, provider).log_in("corp", prompt, device=False).subject == "corp:alice"


def test_a_login_ends_at_its_fixed_expiry(home, provider):
    logins = configure(home, provider, lifetime=0.2)
    logins.log_in("corp", browse, device=False)
    until(lambda: not logins.current())

    with pytest.raises(Unauthenticated):
        credential(home)


def test_a_login_that_the_provider_ended_asks_for_a_new_one(home, provider):
    configure(home, provider).log_in("corp", browse, device=False)
    with closing(sqlite3.connect(provider.folder / "db")) as database, database:
        database.execute("DELETE FROM oauth2_provider_refreshtoken")

    with pytest.raises(Unauthenticated, match="invalid_grant"):
        credential(home)


async def test_from_tenure_login_to_a_tool_and_on_to_tenure_logout(home, provider, kit, log):
    grants_of(home).forget("kit")
    rule = '[[allow]]\nsubject = "corp:alice"\ncommand = "kit.send"'
    configure(home, provider, more=rule)
    send = "kit.send", {"log": str(log), "how": "tell"}

    async with bench_at(home) as bench:
        assert "tenure login corp" in (await bench.call(*send))["message"]
        with running([*TENURE, "login"], env=environment(home), stderr=subprocess.PIPE) as login:
            browse(login.stderr.readline().decode().split()[1])
            assert login.wait() == 0

        assert (await bench.call("kit.look", {}))["code"] == "PERMISSION_DENIED"
        assert await bench.call(*send) == "I hold [redacted]"
        assert works(provider, *lines(log))
        printed(home, "logout")
        assert (await bench.call(*send))["code"] == "UNAUTHENTICATED"

        decided = [
            (each["subject"], each["decision"]) for each in await bench.events("broker.decided")
        ]
    assert decided == [
        ("local", "login_required"),
        ("corp:alice", "deny"),
        *[("corp:alice", "allow")] * 2,
        ("local", "login_required"),
    ]


def test_a_login_names_its_resources_and_serves_no_other(home, provider):
    opened = []
    configure(home, provider).log_in(
        "corp", lambda url, _: opened.append(url) or browse(url), device=False
    )
    assert parse_qs(urlsplit(opened[0]).query)["resource"] == [f"{provider.issuer}/bank"]

    logins = configure(
        home, provider, more='[resources.shop]\nurl = "https://shop.test"\nlogin = "corp"'
    )

    with pytest.raises(Unauthenticated, match=r"was not made for https://shop\.test"):
        logins.credential("shop", read_policy(home).resources["shop"])
    assert works(provider, credential(home))
