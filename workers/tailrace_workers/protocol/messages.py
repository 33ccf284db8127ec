"""The messages between a front end and an engine. A sequence is one choice of a request."""

import math
import sys
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS

PROTOCOL_VERSION = 9
"""Raise it with any change to a message: in a redeploy, a new router may meet an old leader."""

SEQUENCE_IDS_PER_CONNECTION = 2**40

BACKGROUND = 2**31
"""The priority of work that only fills idle capacity. Callers' priorities are all below it."""


class Range(NamedTuple):
    """The values of a setting that the sampler can handle, both ends included."""

    low: float
    high: float = math.inf


_FINITE = Range(-sys.float_info.max, sys.float_info.max)
_POSITIVE = Range(math.ulp(0))
_UINT64 = Range(0, 2**64 - 1)


class Sampling(NamedTuple):
    """A sequence's `SamplingParams`, with every default filled in.

    The front end copies each setting of the same name, and the engine enforces each `Range`.
    """

    max_tokens: Annotated[int, Range(0)]
    min_tokens: Annotated[int, Range(0, 2**31 - 1)] = 0
    stop_token_ids: tuple[int, ...] = ()
    """Includes the EOS ids."""
    temperature: Annotated[float, Range(0)] = 0.0
    top_p: Annotated[float, Range(0, 1)] = 1.0
    top_k: Annotated[int, Range(0)] = 0
    min_p: Annotated[float, Range(0, 1)] = 0.0
    seed: Annotated[int, _UINT64] = 0
    choice: int = 0
    """The sequence's index among the `n` choices of its request. `AddChoices.split` sets it."""
    presence_penalty: Annotated[float, _FINITE] = 0.0
    frequency_penalty: Annotated[float, _FINITE] = 0.0
    repetition_penalty: Annotated[float, _POSITIVE] = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: Annotated[int | None, Range(0)] = None
    prompt_logprobs: Annotated[int | None, Range(0)] = None
    grammar: str | None = None
    """In llguidance's form."""
    allowed_token_ids: tuple[int, ...] = ()
    """Empty allows all."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """The last token of each is forbidden where the output ends in its others."""

    @property
    def is_constrained(self) -> bool:
        """Whether each of its tokens needs a mask."""
        return self.grammar is not None or bool(self.allowed_token_ids or self.bad_words)

    def without_constraints(self) -> "Sampling":
        return self._replace(grammar=None, allowed_token_ids=(), bad_words=())


class Adapter(NamedTuple):
    """All that a rank needs to load an adapter. Every request that uses one carries this."""

    source: str
    """An absolute folder, or a repository of the Hub."""
    revision: str | None
    """The repository's commit."""
    digest: str
    """Of its weights and scales, in hex. Adapters with one digest are one adapter."""


class AddRequest(NamedTuple):
    """One choice of an `AddChoices`, as the parts of an engine take it."""

    sequence_id: int
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    sampling: Sampling
    priority: int = 0
    cache_salt: str | None = None
    adapter: Adapter | None = None


class Choice(NamedTuple):
    choice_index: int
    output_token_ids: list[int]
    """It resumes after these."""


class AddChoices(NamedTuple):
    """Start or resume a request's choices. What they share is sent and validated once."""

    choices: dict[int, Choice]
    """By sequence id."""
    prompt_token_ids: list[int]
    sampling: Sampling
    """Its `prompt_logprobs` are computed for the first of the `choices` only."""
    priority: int = 0
    """Lower goes first."""
    cache_salt: str | None = None
    """Only sequences with the same salt share cached blocks."""
    adapter: Adapter | None = None
    """Likewise for its digest. The engine loads it on first use."""
    second_segment: int | None = None
    """For an encoder that reads a pair of texts: the position at which the second begins."""

    def split(self) -> Iterator[AddRequest]:
        """All get the same `prompt_token_ids` object, so the scheduler hashes it once."""
        sampling = self.sampling
        for sequence_id, choice in self.choices.items():
            yield AddRequest(
                sequence_id=sequence_id,
                prompt_token_ids=self.prompt_token_ids,
                output_token_ids=choice.output_token_ids,
                sampling=sampling._replace(choice=choice.choice_index),
                priority=self.priority,
                cache_salt=self.cache_salt,
                adapter=self.adapter,
            )
            sampling = sampling._replace(prompt_logprobs=None)


class EngineCommands(NamedTuple):
    """The one kind of message from a front end to an engine."""

    add_requests: list[AddChoices]
    aborts: list[int]
    """Sequence ids."""


class TokenLogprobs(NamedTuple):
    """At one position: the logprob and rank of its token, and the likeliest tokens by rank."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class SequenceOutput(NamedTuple):
    """What one step added to a sequence."""

    sequence_id: int
    token_ids: list[int]
    # Tuples, since an empty one needs no allocation for each token.
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    """Over all steps, these start at the prompt's second token."""
    cached_tokens: int = 0
    """Read it from a sequence's first output."""
    finish_reason: Literal["stop", "length"] | None = None
    failure: str | None = None
    """Why the engine gave this sequence up."""
    num_drafts: int = 0
    """Those that the step verified. All of `token_ids` but the last were among them."""
    pooled: bytes = b""
    """A pooling model's only output: a vector of float32."""


class PlainOutputs(NamedTuple):
    """Outputs that are one token and nothing else. Most are, and columns cost far less to send."""

    sequence_ids: list[int]
    token_ids: list[int]

    def expand(self) -> list[SequenceOutput]:
        pairs = zip(self.sequence_ids, self.token_ids, strict=True)
        return [SequenceOutput(sequence_id, [token_id]) for sequence_id, token_id in pairs]


class SchedulerStats(NamedTuple):
    """A front end is told of its own sequences, and of the whole cache."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    """Of its fullest pool."""
    others_running: int = 0
    others_live: int = 0
    """The other front ends' sequences that are not in the background, running or not."""


class StepOutputs(NamedTuple):
    """One step's outputs for a front end's sequences. With only `stats`, it is a heartbeat."""

    full_outputs: list[SequenceOutput]
    """Those that are not plain. A sequence's first and last are always here."""
    stats: SchedulerStats
    preemptions: int = 0
    admitted: tuple[int, ...] = ()
    """The sequences that left the queue at the step's start."""
    seconds: float = 0.0
    """The step's duration."""
    computed_tokens: int = 0
    plain_outputs: PlainOutputs = PlainOutputs([], [])

    @property
    def outputs(self) -> list[SequenceOutput]:
        """All of them, each sequence's in order."""
        return self.plain_outputs.expand() + self.full_outputs


class Handshake(NamedTuple):
    """An engine's first message: it is ready, and can cache so many tokens."""

    version: int = PROTOCOL_VERSION
    """It comes first in every version."""
    cache_tokens: int = 0
    backend: str = ""
    first_sequence_id: int = 0
    """The connection numbers its sequences from here, so that no two connections' ids collide."""
    max_num_seqs: int = DEFAULT_MAX_NUM_SEQS
    """Unless it was set, it depends on the engine's GPU. Recurrent states may limit it further."""
    max_length: int = 0
    """The longest sequence that it takes. With only windows, that may exceed `cache_tokens`."""
    arithmetic: str = ""
    """Engines with different ones may give a request different tokens."""
    engine_id: int = 0
    """Random, and the same for every connection to one engine."""
