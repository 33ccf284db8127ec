"""The HTTP client of the `tailrace` commands: URLs, the API key, sessions and replies.

`tailrace --help` imports this module, so what is slow to import waits for the first session.
"""

import base64
import json
import os
import re
import ssl
import urllib.parse
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import SplitResult

if TYPE_CHECKING:
    import aiohttp

DEFAULT_URL = "http://127.0.0.1:8000"
DONE = b"[DONE]"
"""The data of the event that ends an OpenAI stream."""

_MAX_LINE_BYTES = 2**26
_MAX_PLAIN_ERROR_LENGTH = 300
_ILLEGAL_IN_HEADER = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")


class HttpClientError(ValueError):
    """An unusable URL, API key, proxy or reply. The message is one line, without the key."""


def parse_url(text: str) -> SplitResult:
    """Parses an HTTP or HTTPS URL. Without a scheme, it is taken for HTTP."""
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    raise HttpClientError(f"cannot reach {text}: it is not a URL like {DEFAULT_URL}")


def server_root(text: str) -> str:
    """The URL that /health and /v1 follow, from a host or a client's base URL."""
    url = parse_url(text)
    return url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()


def api_base(text: str) -> str:
    """The URL that /completions follows, from a host, a client's base URL or a route.

    Other servers have the API under any path, so /v1 is added only where there is no path.
    """
    url = parse_url(text)
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{url.scheme}://{url.netloc}{path or '/v1'}"


def api_key() -> str:
    """The first in TAILRACE_API_KEY, or "". It is stripped, as the server strips its own."""
    key = os.environ.get("TAILRACE_API_KEY", "").strip().partition("\n")[0].strip()
    if _ILLEGAL_IN_HEADER.search(key):
        raise HttpClientError("TAILRACE_API_KEY must be printable text")
    return key


class Session:
    """A pool of connections to one server, without a size limit. Create it on an event loop.

    Requests carry the API key, or the user and password of `url` if it has them. With
    `trust_env`, the proxy variables apply, and certifi's certificates replace the system's.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: "aiohttp.ClientTimeout",
        trust_env: bool = False,
        keepalive_s: float = 15,
        cookie_jar: "aiohttp.CookieJar | None" = None,
    ) -> None:
        import aiohttp

        server = parse_url(url)
        self._url = _without_credentials(server)
        # Not the session's default headers: aiohttp sends those in a CONNECT to the proxy too.
        self._headers: dict[str, str] = {}
        if key := api_key():
            self._headers["Authorization"] = f"Bearer {key}"
        if credentials := _basic_auth(server):
            self._headers["Authorization"] = credentials

        # aiohttp's own trust_env ignores ALL_PROXY, and fails if .netrc and a key both apply.
        proxy = _proxy_for(server) if trust_env else None
        self._proxy = _without_credentials(proxy) if proxy else None
        self._tunnel_headers: dict[str, str] = {}
        is_https = server.scheme == "https"
        if proxy and (credentials := _basic_auth(proxy)):
            read_by_proxy = self._tunnel_headers if is_https else self._headers
            read_by_proxy["Proxy-Authorization"] = credentials

        uses_tls = is_https or (proxy is not None and proxy.scheme == "https")
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=keepalive_s,
            ssl=_ssl_context() if trust_env and uses_tls else True,
        )
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=timeout, cookie_jar=cookie_jar
        )

    def request(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        allow_redirects: bool = False,
        timeout: "aiohttp.ClientTimeout | None" = None,
    ) -> "AbstractAsyncContextManager[aiohttp.ClientResponse]":
        """Sends `body` as JSON. Leaving the context before the reply's end hangs up."""
        return self._session.request(
            method,
            self._url + path,
            json=body,
            headers=self._headers,
            proxy=self._proxy,
            proxy_headers=self._tunnel_headers,
            allow_redirects=allow_redirects,
            timeout=timeout or self._session.timeout,
        )

    async def close(self) -> None:
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def read_events(blocks: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """For each block of a server-sent event stream, the data of the events that it completes.

    Each `data:` line is an event, as in OpenAI's API. A last line without an ending may have been
    cut short, so it counts only if it is `DONE`.
    """
    partial = b""
    async for block in blocks:
        *lines, partial = (partial + block.replace(b"\r", b"\n")).split(b"\n")
        if len(partial) > _MAX_LINE_BYTES:
            raise HttpClientError("a line of the reply does not end")
        yield _event_data(lines)
    if _event_data([partial]) == [DONE]:
        yield [DONE]


def error_message(body: bytes) -> str:
    """An OpenAI error's message, or the start of any other body, without control characters."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")[:_MAX_PLAIN_ERROR_LENGTH]
    return "".join(char if char.isprintable() else " " for char in text).strip()


class ModelCard(NamedTuple):
    name: str
    root: str
    """The model behind the served name, or the name itself if the server does not say."""


def first_model(listing: Any) -> ModelCard | None:
    """The first model in a decoded reply of /v1/models."""
    match listing:
        case {"data": [{"id": name} as card, *_]}:
            return ModelCard(name=str(name), root=str(card.get("root") or name))
    return None


def _event_data(lines: list[bytes]) -> list[bytes]:
    return [
        data
        for line in lines
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip())
    ]


def _without_credentials(url: SplitResult) -> str:
    _, _, address = url.netloc.rpartition("@")
    return url._replace(netloc=address).geturl()


def _basic_auth(url: SplitResult) -> str | None:
    if not (url.username or url.password):
        return None
    credentials = urllib.parse.unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return f"Basic {base64.b64encode(credentials).decode()}"


def _proxy_for(server: SplitResult) -> SplitResult | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose."""
    from urllib.request import getproxies

    proxies = getproxies()
    proxy = proxies.get(server.scheme) or proxies.get("all")
    no_proxy = proxies.get("no", "").lower().split(",")
    if not proxy or any(_matches_no_proxy(server, entry.strip()) for entry in no_proxy):
        return None
    try:
        return parse_url(proxy)
    except HttpClientError:  # Its message would show the proxy's password.
        raise HttpClientError("the proxy in the environment is not an HTTP or HTTPS URL") from None


def _matches_no_proxy(server: SplitResult, entry: str) -> bool:
    """An entry is `*`, a URL, or a host with an optional port, which covers its subdomains."""
    scheme, _, address = entry.rpartition("://")
    address, _, _ = address.partition("/")
    names = (str(server.hostname), f"{server.hostname}:{server.port}")
    if scheme:
        return scheme in (server.scheme, "all") and address in names
    if address == "*" or address in names:
        return True
    domain = "." + address.removeprefix(".")
    return bool(address) and any(name.endswith(domain) for name in names)


def _ssl_context() -> ssl.SSLContext:
    import certifi

    if file := os.environ.get("SSL_CERT_FILE"):
        return ssl.create_default_context(cafile=file)
    if folder := os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=certifi.where())
