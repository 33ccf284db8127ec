"""Lets every router answer for files and batches, although only one owns their store."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from fastapi import Request, Response
from fastapi.routing import APIRoute

from tailrace.batch.jobs.owner import LOCK_POLL_SECONDS, LOCK_WAIT_SECONDS, StoreOwner

_Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class OwnerPeers(Protocol):
    def claim(self) -> None:
        """Tells the others that this router owns the store."""

    async def forward(self, request: Request) -> Response:
        """To the owner. Raises ConnectionError, before the body is read, if there is none."""


def forwarding(owner: StoreOwner, peers: OwnerPeers) -> type[APIRoute]:
    async def answer(request: Request, handle: _Handler) -> Response:
        is_upload = request.method == "POST" and request.url.path.endswith("/v1/files")
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while await owner.is_owned_elsewhere(create=is_upload):
            with contextlib.suppress(ConnectionError):
                return await peers.forward(request)
            if time.monotonic() > deadline:
                raise owner.locked_error()
            await asyncio.sleep(LOCK_POLL_SECONDS)
        return await handle(request)

    class ForwardingRoute(APIRoute):
        def get_route_handler(self) -> _Handler:
            handle = super().get_route_handler()

            async def handle_or_forward(request: Request) -> Response:
                return await answer(request, handle)

            return handle_or_forward

    return ForwardingRoute
