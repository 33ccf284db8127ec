"""HTTP between routers, on Unix sockets that only this user can reach."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import quote

import aiohttp
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from tailrace.serve.peers.folder import RouterFolder

SAVE_URL = "/save_metrics"

_SAVE_SECONDS = 2
_SILENT_SECONDS = 300
_OWNER_FILE = "batch-owner"
_REQUEST_HEADERS = ("content-type", "content-length", "content-encoding", "range", "if-range")
_HEADERS_OF_A_HOP = ("connection", "date", "server", "transfer-encoding")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are Ray's."""
        yield


class PeerCalls:
    """Also the batch service's `OwnerPeers`."""

    def __init__(self, folder: RouterFolder) -> None:
        self._folder = folder
        # The folder's own path may be too long for a socket's.
        self._short_path = Path(f"/proc/self/fd/{os.open(folder.path, os.O_RDONLY)}")

    async def serve(self, app: FastAPI) -> None:
        """Runs until it is cancelled."""
        path = self._socket_path(self._folder.slot)
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False)
            await _Server(config).serve([listener])

    async def ask_to_save(self, slot: int) -> None:
        """A router that does not answer is shown as it last saved."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session(slot, aiohttp.ClientTimeout(_SAVE_SECONDS)) as session:
                await session.post(SAVE_URL)

    def claim(self) -> None:
        self._folder.write(_OWNER_FILE, b"%d" % self._folder.slot)

    async def forward(self, request: Request) -> Response:
        slot = int(self._folder.read(_OWNER_FILE) or self._folder.slot)
        if slot == self._folder.slot:
            raise ConnectionError
        async with contextlib.AsyncExitStack() as stack:
            session = self._session(slot, aiohttp.ClientTimeout(sock_read=_SILENT_SECONDS))
            await stack.enter_async_context(session)
            reply = await _send(session, request)
            closing = stack.pop_all()

        async def content() -> AsyncIterator[bytes]:
            async with closing:
                async for part in reply.content.iter_any():
                    yield part

        headers = {k: v for k, v in reply.headers.items() if k.lower() not in _HEADERS_OF_A_HOP}
        return StreamingResponse(content(), reply.status, headers)

    def _session(self, slot: int, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        connector = aiohttp.UnixConnector(str(self._socket_path(slot)))
        return aiohttp.ClientSession("http://router", connector=connector, timeout=timeout)

    def _socket_path(self, slot: int) -> Path:
        return self._short_path / f"{slot}.socket"


async def _send(session: aiohttp.ClientSession, request: Request) -> aiohttp.ClientResponse:
    """The path is made anew from its route, so that a client cannot reach another."""
    values = {name: quote(value, safe="") for name, value in request.path_params.items()}
    try:
        return await session.request(
            request.method,
            request.scope["route"].path.format(**values),
            params=request.query_params.multi_items(),
            headers={k: request.headers[k] for k in _REQUEST_HEADERS if k in request.headers},
            data=request.stream() if request.method == "POST" else None,
            skip_auto_headers=["content-type"],
            allow_redirects=False,
        )
    except aiohttp.ClientConnectorError:
        raise ConnectionError from None
    except (aiohttp.ClientError, TimeoutError):
        message = "the router that owns files and batches stopped during this call"
        raise HTTPException(503, message, {"Retry-After": "1"}) from None
