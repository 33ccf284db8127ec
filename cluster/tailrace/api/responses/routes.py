"""The routes that read, cancel and delete stored responses."""

from typing import Annotated, Literal

import msgspec
from fastapi import FastAPI, HTTPException, Query, Response

from tailrace import validation
from tailrace.api.bodies import json_response
from tailrace.api.responses.background.service import BackgroundResponses
from tailrace.api.responses.background.stream import FollowingResponse
from tailrace.api.responses.store import ResponseStore
from tailrace.errors import InvalidRequestError

URL = "/v1/responses"


class _Kind(msgspec.Struct):
    background: bool


def add_stored_response_routes(
    app: FastAPI, store: ResponseStore | None, background: BackgroundResponses | None
) -> None:
    def not_found(response_id: str) -> HTTPException:
        hint = "" if store else " This server stores none."
        return HTTPException(404, f"Response with id {response_id[:80]!r} not found.{hint}")

    async def read(response_id: str) -> bytes:
        if not (store and (content := await store.read(response_id, "response"))):
            raise not_found(response_id)
        return content

    def require_background(content: bytes, action: str) -> BackgroundResponses:
        if not (background and msgspec.json.decode(content, type=_Kind).background):
            raise InvalidRequestError(f"only a background response can be {action}", "response_id")
        return background

    @app.get(URL + "/{response_id}")
    async def retrieve_response(
        response_id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
    ) -> Response:
        """With `stream`, a background response's events after that `sequence_number`."""
        content = await read(response_id)
        if not stream:
            return Response(content, media_type="application/json")
        service = require_background(content, "streamed again")
        return FollowingResponse(service.follow(response_id, starting_after + 1))

    @app.post(URL + "/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        """A background response that has ended stays as it is."""
        await require_background(await read(response_id), "cancelled").cancel(response_id)
        return Response(await read(response_id), media_type="application/json")

    @app.delete(URL + "/{response_id}")
    async def delete_response(response_id: str) -> Response:
        """Later responses of its conversation keep their own copies of its items."""
        if not (store and await store.delete(response_id)):
            raise not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get(URL + "/{response_id}/input_items")
    async def list_input_items(
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """With those of earlier responses in its conversation."""
        items = await store.items(response_id, "input") if store else None
        if items is None:
            raise not_found(response_id)
        ordered = items if order == "asc" else items[::-1]
        ids = [item["id"] for item in ordered]
        if after is not None and after not in ids:
            raise validation.invalid_value("after", "the id of one of its items", after)
        start = 0 if after is None else ids.index(after) + 1
        page = ordered[start : start + limit]
        bounds = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        has_more = start + limit < len(ordered)
        return json_response({"object": "list", "data": page, "has_more": has_more, **bounds})
