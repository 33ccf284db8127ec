"""Show a running server's models and worker groups."""

import argparse
import asyncio
import json
import sys
from typing import Any

from tailrace.http_client import DEFAULT_URL, HttpClientError, Session, server_root

_GROUP_KEYS = ("id", "state", "running", "waiting")
_RANK_KEYS = ("rank", "pid", "host", "device")
_HEADINGS = ("GROUP", "STATE", "RUNNING", "WAITING", "RANK", "PID", "HOST", "DEVICE")
_TIMEOUT_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="Default: %(default)s.")


def run(options: argparse.Namespace) -> None:
    try:
        print(asyncio.run(_fetch_table(server_root(options.url))))
    except HttpClientError as error:
        sys.exit(f"tailrace: error: {error}")


async def _fetch_table(root: str) -> str:
    import aiohttp

    url = f"{root}/status"
    timeout = aiohttp.ClientTimeout(connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    try:
        async with (
            Session(root, timeout=timeout, trust_env=True) as session,
            session.request("GET", "/status") as reply,
        ):
            body = await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise HttpClientError(f"cannot reach {url}: {error}") from None
    if reply.status == 401:
        raise HttpClientError(f"{url} wants its API key in TAILRACE_API_KEY")
    if reply.status != 200:
        raise HttpClientError(f"{url} answered {reply.status}; is it still starting?")
    try:
        return _report(json.loads(body))
    except (ValueError, LookupError, TypeError):
        raise HttpClientError(f"{url} is not a Tailrace server's") from None


def _report(status: dict[str, Any]) -> str:
    models = status.get("models", [])
    if len(models) < 2 and all(model["state"] not in ("idle", "failed") for model in models):
        return f"Backend: {status['backend']}\n{_table(status['groups'])}"
    parts = []
    for model in models:
        note = model["error"] or model["backend"]
        parts.append(f"{model['name']}: {model['state']}" + (f" ({note})" if note else ""))
        if groups := [group for group in status["groups"] if group["model"] == model["name"]]:
            parts[-1] += f"\n{_table(groups)}"
    return "\n\n".join(parts)


def _table(groups: list[dict[str, Any]]) -> str:
    """One row for each rank. A group's own cells are filled only in its first row."""
    rows = [list(_HEADINGS)]
    for group in groups:
        group_cells = [str(group[key]) for key in _GROUP_KEYS]
        for rank in group["ranks"] or [{}]:
            rows.append(group_cells + [str(rank.get(key, "-")) for key in _RANK_KEYS])
            group_cells = [""] * len(_GROUP_KEYS)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)
