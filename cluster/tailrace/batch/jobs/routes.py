"""`/v1/files` and `/v1/batches`"""

import os
import re
import reprlib
from collections.abc import Sequence
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.types import Receive, Scope, Send

from tailrace import validation
from tailrace.api import bodies
from tailrace.api.bodies import json_response
from tailrace.api.endpoints import CHAT_URL, URLS
from tailrace.api.openai.schemas import Metadata
from tailrace.batch.jobs import uploads
from tailrace.batch.jobs.objects import FILE_PREFIX, JOB_PREFIX, File, Job, new_id, now
from tailrace.batch.jobs.owner import StoreOwner
from tailrace.validation import Model, Text, expecting

_WINDOW_SECONDS = 24 * 3600


class ExpiresAfter(Model):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=30 * 24 * 3600)


_ExpiresAfter = Annotated[
    ExpiresAfter,
    expecting("an object with the anchor created_at, and seconds", except_in=("seconds",)),
]


class UploadForm(Model):
    purpose: Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]
    expires_after: _ExpiresAfter | None = None


class BatchBody(Model):
    input_file_id: Text
    endpoint: str = Field(json_schema_extra={"enum": list(URLS)})
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: _ExpiresAfter | None = None

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        if endpoint not in URLS:
            raise ValueError(f"must be {' or '.join(URLS)}")
        return endpoint


class _Download(FileResponse):
    """Sends a file that is already open, so that it may be deleted meanwhile."""

    def __init__(self, content: IO[bytes]) -> None:
        self._content = content
        super().__init__(
            f"/dev/fd/{content.fileno()}",
            media_type="application/octet-stream",
            stat_result=os.fstat(content.fileno()),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._content:
            await super().__call__(scope, receive, send)


def add_file_routes(routes: APIRouter, owner: StoreOwner) -> None:
    store = owner.store

    @routes.post("/v1/files")
    async def upload_file(request: Request) -> Response:
        boundary = uploads.boundary_of(request)
        file_id = new_id(FILE_PREFIX)
        await owner.open(create=True)
        with owner.uploading():
            async with uploads.received(request, boundary, store.staging_path(file_id)) as upload:
                file = _uploaded(file_id, upload)
                await owner.call(store.add_file, file)
        return json_response(file.public())

    @routes.get("/v1/files")
    async def list_files(request: Request) -> Response:
        after, limit = _paging(request, FILE_PREFIX, default=10_000, max_limit=10_000)
        order = request.query_params.get("order", "desc")
        validation.validate("order", order, Literal["asc", "desc"])
        purpose = request.query_params.get("purpose") or None
        files = []
        if await owner.open():
            files = await owner.call(store.files, after, limit + 1, order == "asc", purpose)
        return _page(files, limit)

    @routes.get("/v1/files/{file_id}")
    async def retrieve_file(file_id: str) -> Response:
        if await owner.open() and (file := await owner.call(store.file, file_id)):
            return json_response(file.public())
        raise _not_found("file", file_id)

    @routes.get("/v1/files/{file_id}/content")
    async def download_file(file_id: str) -> Response:
        if await owner.open() and (content := await owner.call(store.open_content, file_id)):
            return _Download(content)
        raise _not_found("file", file_id)

    @routes.delete("/v1/files/{file_id}")
    async def delete_file(file_id: str) -> Response:
        if not (await owner.open() and await owner.call(store.delete_file, file_id)):
            raise _not_found("file", file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})


def add_batch_routes(routes: APIRouter, owner: StoreOwner, model: str) -> None:
    async def find(job_id: str) -> Job:
        if await owner.open() and (job := await owner.call(owner.store.job, job_id)):
            return owner.live(job)
        raise _not_found("batch", job_id)

    example = {"input_file_id": "file-...", "endpoint": CHAT_URL, "completion_window": "24h"}

    @routes.post("/v1/batches", openapi_extra=bodies.openapi_body(BatchBody, **example))
    async def create_batch(request: Request) -> Response:
        body = BatchBody.from_body(await bodies.read(request), nested_param=True)
        job = _new_job(body, model)
        if not (await owner.open() and await owner.submit(job)):
            raise _not_found("file", job.input_file_id)
        return json_response(job.public())

    @routes.get("/v1/batches")
    async def list_batches(request: Request) -> Response:
        after, limit = _paging(request, JOB_PREFIX, default=20, max_limit=100)
        jobs = await owner.call(owner.store.jobs, after, limit + 1) if await owner.open() else []
        return _page([owner.live(job) for job in jobs], limit)

    @routes.get("/v1/batches/{batch_id}")
    async def retrieve_batch(batch_id: str) -> Response:
        return json_response((await find(batch_id)).public())

    @routes.post("/v1/batches/{batch_id}/cancel")
    async def cancel_batch(batch_id: str) -> Response:
        job = await owner.cancel(await find(batch_id))
        if job.status not in ("cancelling", "cancelled"):
            message = f"a batch whose status is {job.status!r} cannot be cancelled"
            raise HTTPException(409, message, {"X-Should-Retry": "false"})
        return json_response(job.public())


def _uploaded(file_id: str, upload: uploads.Upload) -> File:
    fields: dict[str, object] = {"purpose": upload.fields.get("purpose")}
    anchor = upload.fields.get("expires_after[anchor]")
    seconds = upload.fields.get("expires_after[seconds]")
    if anchor or seconds:
        fields["expires_after"] = {"anchor": anchor, "seconds": _parse_digits(seconds)}
    form = UploadForm.from_body(fields, nested_param=True)
    created_at = now()
    return File(
        id=file_id,
        bytes=upload.size,
        created_at=created_at,
        expires_at=created_at + form.expires_after.seconds if form.expires_after else None,
        filename=upload.filename,
        purpose=form.purpose,
    )


def _new_job(body: BatchBody, model: str) -> Job:
    created_at = now()
    return Job(
        id=new_id(JOB_PREFIX),
        model=model,
        endpoint=body.endpoint,
        input_file_id=body.input_file_id,
        completion_window=body.completion_window,
        created_at=created_at,
        expires_at=created_at + _WINDOW_SECONDS,
        metadata=body.metadata,
        output_lifetime=body.output_expires_after.seconds if body.output_expires_after else None,
        http_limits=True,
    )


def _paging(request: Request, prefix: str, default: int, max_limit: int) -> tuple[str | None, int]:
    after = request.query_params.get("after") or None
    if after and not re.fullmatch(prefix + "[0-9a-f]{32}", after):
        raise validation.invalid_value("after", "an id from this list", after)
    limit = _parse_digits(request.query_params.get("limit") or str(default))
    if not isinstance(limit, int) or not 1 <= limit <= max_limit:
        raise validation.invalid_value("limit", f"an integer from 1 to {max_limit}", limit)
    return after, limit


def _parse_digits(text: str | None) -> int | str | None:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else text


def _page(found: Sequence[File | Job], limit: int) -> Response:
    """`found` has one more than `limit` if there are more."""
    data = [one.public() for one in found[:limit]]
    return json_response(
        {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(found) > limit,
        }
    )


def _not_found(kind: str, id_: str) -> HTTPException:
    return HTTPException(404, f"there is no {kind} with the id {reprlib.repr(id_)}")
