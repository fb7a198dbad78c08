"""A failed request, made by a real client to a real server, can be read after it is rebuilt."""

import gzip
import json
import socket
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pydantic_ai
import pytest
import requests
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_core import from_json, to_json

from tenure.values.exceptions import describe, rebuild, record, trace

SECRET = "hunter2"
HEADERS = {"X-Api-Key": f"{SECRET}-header", "Cookie": f"id={SECRET}", "X-Trace": "t-1"}
QUERY = f"?page=2&apiKey={SECRET}&X-Amz-Signature={SECRET}"
PUBLIC_QUERY = "?page=2&apiKey=***&X-Amz-Signature=***"
BODY = {"error": {"message": "Trop tôt for ***.", "type": "rate_limit_error"}}
HELLO = [{"role": "user", "content": SECRET}]


class Refusing(BaseHTTPRequestHandler):
    """Answers 429, and quotes the key that it was sent."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("X-Api-Key") or self.headers.get("Authorization", "***")
        body = json.dumps(BODY, ensure_ascii=False).replace("***", key).encode()
        body *= 50_000 if self.path == "/long" else 1
        self.send_response(429, "Slow Down")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", "application/json; charset=utf-8")
        self.send_header("Content-Length", str(len(body) + (self.path == "/stalled")))
        self.send_header("Retry-After", "7")
        self.send_header("X-Ratelimit-Remaining-Tokens", "0")
        self.send_header("Set-Cookie", f"id={SECRET}")
        self.end_headers()
        self.wfile.write(body)
        if self.path == "/stalled":
            self.server.over.wait()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.over = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.over.set()
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def rebuilt(caught):
    """Recorded twice, as it is when it leaves a step inside a step."""
    error = caught.value
    assert SECRET not in describe(error)
    for _ in range(2):
        stored = to_json(record(error))
        assert SECRET.encode() not in stored
        error = rebuild(from_json(stored))
    assert isinstance(error, caught.type)
    return error


def with_user(url):
    return url.replace("//", f"//{SECRET}:{SECRET}@")


def assert_is_the_refusal(response):
    assert (response.status_code, response.json()) == (429, BODY)
    assert "Trop tôt" in response.text
    assert response.headers["retry-after"] == "7"
    assert response.headers["x-ratelimit-remaining-tokens"] == "0"


@pytest.mark.parametrize("client", [httpx, httpx2, requests], ids=lambda each: each.__name__)
def test_a_status_error_keeps_its_request_and_response(client, url):
    response = client.post(f"{with_user(url)}/pay{QUERY}", headers=HEADERS, json=[SECRET])
    with pytest.raises(Exception, match="Slow Down") as caught:
        response.raise_for_status()
    error = rebuilt(caught)
    assert_is_the_refusal(error.response)
    assert (error.request.method, str(error.request.url)) == ("POST", f"{url}/pay{PUBLIC_QUERY}")
    assert error.response.url == error.request.url
    assert error.request.headers["x-trace"] == "t-1"
    assert "authorization" not in error.request.headers
    with pytest.raises(caught.type, match="Slow Down"):
        error.response.raise_for_status()


@pytest.mark.parametrize("client", [httpx, httpx2, requests], ids=lambda each: each.__name__)
def test_a_connection_error_keeps_its_request(client, dead_url):
    with pytest.raises(Exception, match="refused") as caught:
        client.get(f"{dead_url}/{QUERY}", headers=HEADERS)
    assert str(rebuilt(caught).request.url) == f"{dead_url}/{PUBLIC_QUERY}"


def test_an_unread_httpx_body_stays_unread(url):
    with pytest.raises(httpx.HTTPStatusError) as caught, httpx.stream("GET", url) as response:
        response.raise_for_status()
    with pytest.raises(httpx.ResponseNotRead):
        _ = rebuilt(caught).response.text


def test_a_streamed_requests_body_is_read(url):
    with pytest.raises(requests.HTTPError) as caught:
        requests.get(url, stream=True).raise_for_status()
    assert_is_the_refusal(rebuilt(caught).response)


def test_a_long_body_is_cut(url):
    with pytest.raises(httpx.HTTPStatusError) as caught:
        httpx.get(f"{url}/long").raise_for_status()
    assert 200_000 < len(rebuilt(caught).response.content) <= 262_144


async def test_aiohttp(url, dead_url):
    async with aiohttp.ClientSession(raise_for_status=True, headers=HEADERS) as session:
        with pytest.raises(aiohttp.ClientResponseError) as refused:
            await session.get(f"{with_user(url)}/pay{QUERY}")
        with pytest.raises(aiohttp.ClientConnectorError) as unreached:
            await session.get(dead_url)
    error = rebuilt(refused)
    assert (error.status, error.message, error.headers["retry-after"]) == (429, "Slow Down", "7")
    request = error.request_info
    assert (request.method, request.url.path, request.url.query["page"]) == ("GET", "/pay", "2")
    error = rebuilt(unreached)
    assert f"http://{error.host}:{error.port}" == dead_url
    assert isinstance(error.os_error, ConnectionRefusedError)


def test_urllib(url, dead_url):
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(f"{url}/pay{QUERY}")
    error = rebuilt(refused)
    assert (error.status, error.reason, error.headers["retry-after"]) == (429, "Slow Down", "7")
    assert (error.url, json.load(error)) == (f"{url}/pay{PUBLIC_QUERY}", BODY)
    with pytest.raises(urllib.error.URLError) as unreached:
        urllib.request.urlopen(dead_url)
    assert isinstance(rebuilt(unreached).reason, ConnectionRefusedError)


def test_a_body_that_stalls_is_kept_as_far_as_it_came(url):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{url}/stalled")
    assert json.load(rebuilt(caught)) == BODY
    caught.value.close()  # It would hang if a read were still under way.


def test_openai(url):
    client = openai.OpenAI(base_url=url, api_key=f"{SECRET}-key", max_retries=0)
    with pytest.raises(openai.RateLimitError) as caught:
        client.chat.completions.create(model="any", messages=HELLO)
    error = rebuilt(caught)
    assert_is_the_refusal(error.response)
    assert (error.status_code, error.body, error.request.method) == (429, BODY["error"], "POST")


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key=f"{SECRET}-key", max_retries=0)
    with pytest.raises(anthropic.RateLimitError) as caught:
        client.messages.create(model="any", max_tokens=1, messages=HELLO)
    error = rebuilt(caught)
    assert_is_the_refusal(error.response)
    assert (error.status_code, error.body, error.request.url.path) == (429, BODY, "/v1/messages")


async def test_pydantic_ai(url):
    async with openai.AsyncOpenAI(base_url=url, api_key=f"{SECRET}-key", max_retries=0) as client:
        model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
        with pytest.raises(pydantic_ai.ModelHTTPError) as caught:
            await pydantic_ai.Agent(model).run("Hello")
    error = rebuilt(caught)
    assert (error.status_code, error.body, error.retry_after) == (429, BODY["error"], 7)
    assert error.headers["retry-after"] == "7"
    assert_is_the_refusal(error.__cause__.response)


@pytest.mark.parametrize(
    "path", ["bot1234:{}/sendMessage", "services/T01AB/B02CD/{}", "api/webhooks/1234/{}?wait=true"]
)
def test_a_secret_in_the_path_of_a_well_known_service_is_not_recorded(path):
    url = f"https://example.com/{path.format('x9Kq-made_up_for_this_test')}"
    with pytest.raises(httpx.HTTPStatusError) as raised:
        httpx.Response(404, request=httpx.Request("POST", url)).raise_for_status()
    recorded = str([record(raised.value), trace(raised.value)])
    assert "made_up" not in recorded and path.format("***") in recorded
