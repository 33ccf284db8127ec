"""What the router needs of the Serve replica that hosts it, and that Serve does not publish."""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any

import ray
from ray.serve._private.constants import RAY_SERVE_SHUTDOWN_TIER_TIMEOUT_S

from tailrace.serve.settings import HOOK, HOOK_VARIABLE

_POLL_SECONDS = 0.2
_ACCEPTS_A_TURN = 32


class RouterHost:
    def __init__(self) -> None:
        worker: Any = ray._private.worker.global_worker
        self._replica = worker.actors[worker.actor_id]._replica_impl
        self._controller = self._replica._controller_handle
        self.session_folder = Path(worker.node.get_session_dir_path())
        """Ray's own, which lasts as long as the head node's processes."""

    async def address(self) -> tuple[str, int]:
        """Where clients reach the API."""
        options = await self._controller.get_http_config.remote()
        return options.host or "0.0.0.0", options.port

    async def has_hook(self) -> bool:
        """Whether Serve was started with `tailrace.serve.hook`."""
        variable = self._controller.__ray_call__.remote(lambda _: os.environ.get(HOOK_VARIABLE))
        return bool(await variable == HOOK)

    async def until_stopped(self) -> None:
        """From then on Serve waits for the open calls, and kills the replica if they last."""
        while not self._replica._shutting_down:
            await asyncio.sleep(_POLL_SECONDS)

    async def shutdown_seconds(self) -> float | None:
        """If all of Serve is shutting down, how long it waits for this replica."""
        is_shutdown = await self._controller.__ray_call__.remote(lambda it: it._shutting_down)
        return RAY_SERVE_SHUTDOWN_TIER_TIMEOUT_S if is_shutdown else None

    async def accept_faster(self) -> None:
        """uvloop accepts one connection for each listener in a turn of the loop, however long."""
        while not self._replica._user_callable_initialized:
            await asyncio.sleep(_POLL_SECONDS)
        if (server := self._replica._direct_ingress_http_server) is None:
            return
        while not server.started:
            await asyncio.sleep(_POLL_SECONDS)

        def protocol() -> Any:
            return server.config.http_protocol_class(
                config=server.config,
                server_state=server.server_state,
                app_state=server.lifespan.state,
            )

        (listener,) = server.servers[0].sockets
        for _ in range(_ACCEPTS_A_TURN - 1):
            copy = socket.fromfd(listener.fileno(), listener.family, listener.type)
            # uvicorn closes all of its `servers` when it stops.
            server.servers.append(
                await asyncio.get_running_loop().create_server(
                    protocol, sock=copy, ssl=server.config.ssl, backlog=socket.SOMAXCONN
                )
            )
