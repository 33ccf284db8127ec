"""The routes that read and delete stored responses."""

from typing import Annotated, Literal

from fastapi import FastAPI, HTTPException, Query, Response

from tailrace import validation
from tailrace.api.bodies import json_response
from tailrace.api.responses.store import ResponseStore

URL = "/v1/responses"


def add_stored_response_routes(app: FastAPI, store: ResponseStore | None) -> None:
    def not_found(response_id: str) -> HTTPException:
        hint = "" if store else " This server stores none."
        return HTTPException(404, f"Response with id {response_id[:80]!r} not found.{hint}")

    @app.get(URL + "/{response_id}")
    async def retrieve_response(response_id: str) -> Response:
        content = await store.read(response_id, "response") if store else None
        if content is None:
            raise not_found(response_id)
        return Response(content, media_type="application/json")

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
