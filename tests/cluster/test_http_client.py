"""The HTTP client that all commands share."""

import contextlib
import os
import random
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import pytest

from tailrace import http_client
from tailrace.http_client import DONE, HttpClientError, Session


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("SSL_CERT_", "TAILRACE_API_KEY")):
            monkeypatch.delenv(name)


class Recorder(BaseHTTPRequestHandler):
    """Serves as a server or as a proxy. It answers GET itself, and refuses tunnels."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.send_response(200 if self.command == "GET" else 403)
        self.end_headers()

    do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def recording(tls=None):
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with recording() as server:
        yield server


@pytest.fixture
def proxy():
    with recording() as proxy:
        yield proxy


async def get(url, **options):
    async with (
        Session(url, timeout=aiohttp.ClientTimeout(total=60), **options) as session,
        session.request("GET", "/health") as reply,
    ):
        return reply.status


@pytest.mark.parametrize(
    ("text", "root", "base"),
    [
        ("host", "http://host", "http://host/v1"),
        ("host:8000/", "http://host:8000", "http://host:8000/v1"),
        ("[::1]:8000", "http://[::1]:8000", "http://[::1]:8000/v1"),
        ("HTTPS://host/v1/", "https://host", "https://host/v1"),
        ("http://host/team/v1", "http://host/team", "http://host/team/v1"),
        ("http://host/team", "http://host/team", "http://host/team"),
    ],
)
def test_spellings_of_a_url(text, root, base):
    assert http_client.server_root(text) == root
    assert http_client.api_base(text) == base


@pytest.mark.parametrize("route", ["completions", "chat/completions/"])
def test_a_route_gives_its_api_base(route):
    assert http_client.api_base(f"host/openai/{route}") == "http://host/openai"


@pytest.mark.parametrize("text", ["", "ftp://host", "http://", "host:0", "host:x", "http://[::1"])
def test_what_is_no_url_is_refused(text):
    with pytest.raises(HttpClientError, match="not a URL"):
        http_client.parse_url(text)


@pytest.mark.parametrize(
    ("key", "user", "authorization"),
    [
        (" ", "", None),
        ("secret\n", "", "Bearer secret"),
        ("", "me:p%40ss@", "Basic bWU6cEBzcw=="),
        ("secret", "me:p%40ss@", "Basic bWU6cEBzcw=="),
    ],
)
async def test_the_key_is_sent_unless_the_url_has_credentials(
    server, monkeypatch, tmp_path, key, user, authorization
):
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("TAILRACE_API_KEY", key)
    await get(f"http://{user}{server.address}/team", trust_env=True)
    [(path, headers)] = server.requests
    assert (path, headers["Authorization"]) == ("/team/health", authorization)


@pytest.mark.parametrize("key", ["secret\rmore", "secret\x7f", "secret\udcff"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(monkeypatch, key):
    monkeypatch.setenv("TAILRACE_API_KEY", key)
    with pytest.raises(HttpClientError, match="TAILRACE_API_KEY") as refusal:
        http_client.api_key()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_a_proxy_is_used_only_with_trust_env(server, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, f"me:p%40ss@{proxy.address}")
    await get(server.address)
    assert (len(server.requests), proxy.requests) == (1, [])
    await get(server.address, trust_env=True)
    [(path, headers)] = proxy.requests
    assert path == f"http://{server.address}/health"
    assert headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="


async def test_a_tunnel_is_asked_for_without_the_key(server, proxy, monkeypatch):
    monkeypatch.setenv("TAILRACE_API_KEY", "secret")
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{proxy.address}")
    with pytest.raises(aiohttp.ClientHttpProxyError) as refusal:
        await get(f"https://{server.address}", trust_env=True)
    [(path, headers)] = proxy.requests
    assert (path, headers["Proxy-Authorization"]) == (server.address, "Basic bWU6cEBzcw==")
    assert "secret" not in str(headers)
    assert "me:" not in str(refusal.value)


async def test_a_proxy_of_another_protocol_is_refused(server, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:secret@{proxy.address}")
    with pytest.raises(HttpClientError, match="proxy") as refusal:
        await get(server.address, trust_env=True)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "a.example", False),
        ("other, *", "a.example", True),
        ("other, A.example", "a.example:8000", True),
        ("a.example", "www.a.example", True),
        ("a.example", "aa.example", False),
        (".a.example", "www.a.example", True),
        (".a.example", "a.example", False),
        ("a.example:8000", "a.example:8000", True),
        ("a.example:8000", "a.example:8001", False),
        ("http://a.example", "a.example", True),
        ("https://a.example", "a.example", False),
        ("::1", "[::1]:8000", True),
        ("127.0.0.1/32", "127.0.0.1", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.example")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (http_client._proxy_for(http_client.parse_url(url)) is None) == is_direct


@pytest.mark.needs("openssl")
async def test_a_private_certificate_is_trusted_only_once_it_is_named(monkeypatch, tmp_path):
    create = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(create.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with recording(tls) as server:
        for trust_env in (False, True):
            with pytest.raises(aiohttp.ClientConnectorCertificateError):
                await get(f"https://{server.address}", trust_env=trust_env)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert await get(f"https://{server.address}", trust_env=True) == 200


async def events_by_block(blocks):
    async def stream():
        for block in blocks:
            yield block

    return [events async for events in http_client.read_events(stream())]


async def test_any_chunking_gives_each_event_as_soon_as_its_line_ends():
    rng = random.Random(0)
    pieces = ["a", "é", "🐈", "x\u2028\x85\x0cy", "data:", "x y", '{"a":1}', "[DONE]"]
    other_lines = [b"", b": keep-alive", b": data: no", b"event: chunk", b"id: 7", b"data:"]
    for _ in range(500):
        stream = b""
        events = []  # The data of each, and the offset of its line's ending.
        for _ in range(rng.randint(1, 8)):
            newline = rng.choice([b"\n", b"\r\n", b"\r"])
            for line in rng.choices(other_lines, k=rng.randrange(3)):
                stream += line + newline
            data = "".join(rng.choices(pieces, k=rng.randint(1, 5))).encode()
            stream += rng.choice([b"data:", b"data: "]) + data
            events.append((data, len(stream)))
            stream += newline * rng.randint(1, 2)
        cuts = sorted(rng.choices(range(len(stream)), k=rng.choice([0, 3, 2 * len(stream)])))
        spans = list(zip([0, *cuts], [*cuts, len(stream)], strict=True))
        expected = [[data for data, at in events if start <= at < stop] for start, stop in spans]
        assert await events_by_block(stream[start:stop] for start, stop in spans) == expected


async def test_a_last_line_without_an_ending_counts_only_if_it_is_done():
    assert await events_by_block([b'data: 1\n\ndata: {"cut']) == [[b"1"]]
    assert await events_by_block([b"data: 1\n\ndata: [DONE]"]) == [[b"1"], [DONE]]


async def test_a_line_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr(http_client, "_MAX_LINE_BYTES", 100)
    with pytest.raises(HttpClientError, match="does not end"):
        await events_by_block([b"data: ", b"a" * 60, b"a" * 60])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"error": {"message": "no\\u001b[2J\\n"}}', "no [2J"),
        (b'{"error": "no"}', '{"error": "no"}'),
        (b"Bad\r\ngateway \xff", "Bad  gateway \ufffd"),
        (b"a" * 1000, "a" * 300),
    ],
    ids=["OpenAI's", "other JSON", "text", "long"],
)
def test_an_error_message_is_one_printable_line(body, message):
    assert http_client.error_message(body) == message


def test_the_first_model():
    assert http_client.first_model({"data": [{"id": "a"}, {"id": "b"}]}) == ("a", "a")
    assert http_client.first_model({"data": [{"id": "a", "root": "org/a"}]}).root == "org/a"
    for listing in (None, [], {"data": []}, {"data": "text"}, {"data": [{}]}):
        assert http_client.first_model(listing) is None


def test_help_imports_nothing_slow():
    code = "import sys, tailrace.cli; tailrace.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tailrace.http_client" in modules
    assert not {"aiohttp", "fastapi", "matplotlib", "ray", "torch", "transformers"} & set(modules)
