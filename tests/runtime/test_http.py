"""What the HTTP client adds to its library. The policy's tests cover each kind of failure."""

import os
import subprocess
import sys
import threading

import pytest

from prmtrain.runtime import http
from prmtrain.runtime.http import Client, RequestError
from tests.support import stub_server
from tests.support.stub_server import KEY, answer


@pytest.fixture(autouse=True)
def a_key_and_no_proxy(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def post(server, body=None, retries=0, cancelled=None):
    return Client(("TEST_KEY",), 30, retries).request(server.url, body or {}, lambda reply: reply, cancelled)


def test_a_redirect_takes_the_key_nowhere():
    with stub_server.serve(None) as other, stub_server.serve(None, [answer(307, b"", Location=other.url)]) as server:
        with pytest.raises(RequestError, match="answered 307"):
            post(server)
        assert other.requests == []


def test_a_reply_has_a_size_limit(monkeypatch):
    monkeypatch.setattr(http, "_LARGEST_REPLY", 100)
    with stub_server.serve(None, [answer(200, "a" * 98), answer(200, "a" * 99)]) as server:
        assert post(server) == "a" * 98
        with pytest.raises(RequestError, match="does not end"):
            post(server)


def test_a_key_is_redacted_before_the_message_is_shortened():
    with stub_server.serve(None, [answer(403, b"a" * 270 + KEY.encode() * 9)]) as server:
        with pytest.raises(RequestError, match=r"a\[key\]") as raised:
            post(server)
        assert KEY[:3] not in str(raised.value)


def test_cancelling_ends_the_retries():
    cancelled = threading.Event()
    cancelled.set()
    with stub_server.serve(None, [answer(503, b"", Retry_After=60)]) as server:
        with pytest.raises(RequestError, match="in 1 try: status 503"):
            post(server, retries=5, cancelled=cancelled)
        assert len(server.requests) == 1


def test_half_a_surrogate_pair_can_be_sent():
    with stub_server.serve(None, [answer(200, 1)]) as server:
        post(server, {"prompt": "\ud83d"})
    assert server.requests[0]["prompt"] == "\ud83d"


@pytest.mark.parametrize(
    ("environment", "reached"),
    [
        ({"HTTP_PROXY": "http://{proxy}"}, "proxy"),
        ({"http_proxy": "{proxy}"}, "proxy"),
        ({"HTTP_PROXY": "http://{proxy}", "NO_PROXY": "127.0.0.1"}, "server"),
        ({"HTTPS_PROXY": "http://{proxy}", "ALL_PROXY": "socks5://{proxy}"}, "server"),
    ],
)
def test_proxies_come_from_the_environment(monkeypatch, environment, reached):
    with (
        stub_server.serve(None, [answer(200, "server")]) as server,
        stub_server.serve(None, [answer(200, "proxy")]) as proxy,
    ):
        for name, value in environment.items():
            monkeypatch.setenv(name, value.format(proxy=f"127.0.0.1:{proxy.server_port}"))
        assert post(server) == reached


def test_the_command_line_starts_without_the_http_library():
    script = "import sys, prmtrain.cli, prmtrain.policy; prmtrain.cli.parsers(); assert 'httpx2' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
