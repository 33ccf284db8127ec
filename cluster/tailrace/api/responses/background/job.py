"""One background response while it runs, and how it is made again from what was saved."""

import dataclasses
import json
from functools import partial
from typing import NamedTuple, Self

import msgspec

from tailrace.api import errors
from tailrace.api.generation import Json
from tailrace.api.openai.schemas import validate_body
from tailrace.api.pacing import Pacer
from tailrace.api.responses import creation
from tailrace.api.responses.background.tables import Progress, SavedJob
from tailrace.api.responses.database import Record
from tailrace.api.responses.reply import ResponseReply, failure
from tailrace.api.responses.schemas import ResponsesBody
from tailrace.api.responses.store import ResponseStore
from tailrace.api.streaming import add_named_event
from tailrace.errors import EngineDeadError, InvalidRequestError
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.request import Request
from tailrace.streaming.collector import Collector
from tailrace_workers.protocol.messages import SequenceOutput, TokenLogprobs


class _Saved(NamedTuple):
    """With the conversation's items, all that decides a job's tokens and events."""

    fields: Json
    """The body, without its `input`."""
    created_at: int
    weights: list[str | None]
    prompt_token_ids: list[int]
    """A template may show today's date."""
    seed: int
    max_tokens: int


class _Chunk(msgspec.Struct, omit_defaults=True):
    token_ids: list[int]
    logprobs: tuple[TokenLogprobs, ...] = ()
    cached_tokens: int = 0


class NewJob(NamedTuple):
    job: "Job"
    request: Request
    record: Record
    saved: bytes
    is_streamed: bool


class Job:
    def __init__(self, front_end: FrontEnd, request: Request, reply: ResponseReply) -> None:
        self.front_end = front_end
        self._reply = reply
        self._collector = front_end.new_collector(request)
        self._collector.leave_logprobs_packed()
        self._events = reply.first_events()
        self._end_number = reply.num_events
        self._chunks = bytearray()
        self._tokens_read = 0
        self._final_response: bytes | None = None

    @classmethod
    async def create(cls, front_end: FrontEnd, fields: Json, store: ResponseStore) -> NewJob:
        conversation = await creation.read(front_end, fields, store)
        if not conversation.body.store:
            raise InvalidRequestError("background needs store to be true", "store")
        request, reply = await creation.build(front_end, conversation, save=None)
        saved = _Saved(
            fields | {"input": [], "model": reply.response["model"]},
            conversation.created_at,
            _weights(front_end, request),
            request.prompt_token_ids,
            request.sampling.seed,
            request.sampling.max_tokens,
        )
        encoded = await front_end.processor.threads.run(partial(json.dumps, saved._asdict()))
        response = msgspec.json.encode(reply.response)
        record = Record(request.request_id, response, conversation.encoded_items)
        job = cls(front_end, request, reply)
        return NewJob(job, request, record, encoded.encode(), conversation.body.stream)

    @classmethod
    async def restore(cls, front_end: FrontEnd, stored: SavedJob) -> Self:
        """Reads the same chunks again, which leaves the reply as it was after its last commit."""
        saved, record = _Saved(**json.loads(stored.job)), stored.record
        body, items = validate_body(saved.fields, ResponsesBody), msgspec.json.decode(record.input)
        conversation = creation.Conversation(record.id, body, items, record.input, saved.created_at)
        request, reply = await creation.build(front_end, conversation, save=None)
        if _weights(front_end, request) != saved.weights:
            raise EngineDeadError("the model was changed during this response")
        sampling = request.sampling._replace(seed=saved.seed, max_tokens=saved.max_tokens)
        ids = saved.prompt_token_ids
        job = cls(
            front_end, dataclasses.replace(request, sampling=sampling, prompt_token_ids=ids), reply
        )
        pacer = Pacer()
        for line in stored.chunks.splitlines():
            chunk = msgspec.structs.asdict(msgspec.json.decode(line, type=_Chunk))
            job._collector.replay(SequenceOutput(0, **chunk))
            await job._read_chunk()
            await pacer.pause_if_due()
        job.take_progress()
        if job._end_number != stored.end_number:
            raise EngineDeadError("the server was changed during this response")
        return job

    async def run(self) -> None:
        """Until the response has ended, well or badly."""
        error = None
        try:
            self.front_end.resume(self._collector)
            while await self._read_chunk():
                pass
        except Exception as raised:
            errors.log_if_unexpected(error := raised)
        finally:
            self.front_end.abort(self._collector)
        self._add_events(self._reply.last_events(error))
        self._final_response = msgspec.json.encode(self._reply.response)

    def take_progress(self) -> Progress | None:
        if not self._events:
            return None
        events, chunks = bytes(self._events), bytes(self._chunks)
        self._events, self._chunks = bytearray(), bytearray()
        return Progress(events, self._end_number, chunks, self._final_response)

    async def _read_chunk(self) -> bool:
        """Returns whether more will come. The last is committed only with the response's end."""
        outputs = await anext(self._collector)
        events = await self._reply.next_events(outputs, self._collector)
        if outputs.finished:
            return False
        self._add_events(events)
        self._chunks += _encode_chunk(
            self._collector, self._tokens_read, outputs.outputs[0].token_ids
        )
        self._tokens_read += len(outputs.outputs[0].token_ids)
        return True

    def _add_events(self, events: bytes | bytearray) -> None:
        self._events += events
        self._end_number = self._reply.num_events


def failure_progress(stored: SavedJob, error: Exception) -> Progress:
    """The end of a job that cannot be restored."""
    response, last_events = failure(msgspec.json.decode(stored.record.response), error)
    events, end_number = bytearray(), stored.end_number + len(last_events)
    for number, (kind, fields) in enumerate(last_events.items(), stored.end_number):
        add_named_event(events, {"type": kind, "sequence_number": number, **fields})
    return Progress(bytes(events), end_number, b"", msgspec.json.encode(response))


def _encode_chunk(collector: Collector, start: int, token_ids: list[int]) -> bytes:
    log = collector.logs[0].logprobs
    positions = range(len(log))[start : start + len(token_ids)]
    cached = 0 if start else collector.cached_tokens
    return msgspec.json.encode(_Chunk(token_ids, tuple(map(log.entry, positions)), cached)) + b"\n"


def _weights(front_end: FrontEnd, request: Request) -> list[str | None]:
    engine = front_end.checkpoint.engine
    return [engine.model, engine.revision, request.adapter and request.adapter.pinned.digest]
