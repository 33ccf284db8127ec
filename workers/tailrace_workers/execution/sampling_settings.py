"""Each running sequence's sampling settings, in a table on the host, and its random numbers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.scheduling.plan import NewRequest

LARGE = 1e30
"""Settings stay within this factor of 1, so that float32 can hold them."""
NO_LOGPROBS = -1

_GREEDY_BELOW = 1e-5
_COLUMNS = np.dtype(
    [
        ("min_length", np.int64),  # The prompt's length plus `min_tokens`.
        ("seed", np.uint64),
        ("choice", np.uint64),
        ("temperature", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("logprobs", np.int32),
        ("has_penalties", bool),
        ("has_logit_bias", bool),
        ("is_constrained", bool),
    ],
    align=True,
)


class Biases(NamedTuple):
    """Each array has rows of (token id, bias)."""

    source: object
    """The settings that they were built from."""
    always: NDArray[Any]
    until_min_tokens: NDArray[Any]
    """These also rule out the stop tokens."""


class SamplingSettings:
    """`table` and `biases` are by `req_index`."""

    def __init__(self, max_rows: int, vocab_size: int) -> None:
        self.table: NDArray[Any] = np.zeros(max_rows, _COLUMNS)
        self.biases: dict[int, Biases] = {}
        self._vocab_size = vocab_size
        self._last_biases: Biases | None = None

    def add(self, request: NewRequest) -> None:
        req_index, sampling = request.req_index, request.sampling
        # Load generators send `min_tokens` with `ignore_eos`, which leaves it nothing to rule out.
        min_tokens = sampling.min_tokens if sampling.stop_token_ids else 0
        settings = self.table[req_index]
        settings["min_length"] = request.prompt_length + min_tokens
        settings["seed"] = sampling.seed
        settings["choice"] = sampling.choice
        settings["temperature"] = 0 if is_greedy(sampling) else min(sampling.temperature, LARGE)
        settings["min_p"] = sampling.min_p
        settings["top_k"] = min(sampling.top_k, self._vocab_size)
        settings["top_p"] = sampling.top_p
        settings["repetition_penalty"] = min(max(sampling.repetition_penalty, 1 / LARGE), LARGE)
        settings["frequency_penalty"] = sampling.frequency_penalty
        settings["presence_penalty"] = sampling.presence_penalty
        settings["logprobs"] = (
            NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        )
        settings["has_penalties"] = has_penalties(sampling)
        settings["has_logit_bias"] = bool(sampling.logit_bias)
        settings["is_constrained"] = request.is_constrained
        if sampling.logit_bias or min_tokens:
            self.biases[req_index] = self._biases_of(sampling)

    def copy(self, req_index: int, targets: list[int]) -> None:
        self.table[targets] = self.table[req_index]
        if req_index in self.biases:
            self.biases.update(dict.fromkeys(targets, self.biases[req_index]))

    def _biases_of(self, sampling: Sampling) -> Biases:
        """A request's choices come in a row, and share arrays that take a millisecond to build."""
        source = sampling.logit_bias, sampling.stop_token_ids
        if self._last_biases is None or self._last_biases.source != source:
            stops = (token for token in sampling.stop_token_ids if 0 <= token < self._vocab_size)
            with_stops = dict(sampling.logit_bias) | dict.fromkeys(stops, -np.inf)
            self._last_biases = Biases(
                source,
                always=np.reshape(sampling.logit_bias, (-1, 2)),
                until_min_tokens=np.reshape(list(with_stops.items()), (-1, 2)),
            )
        return self._last_biases


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1


def has_penalties(sampling: Sampling) -> bool:
    return (
        sampling.repetition_penalty != 1
        or sampling.frequency_penalty != 0
        or sampling.presence_penalty != 0
    )


def random_keys(seeds: ArrayLike, choices: ArrayLike) -> NDArray[np.uint64]:
    """What a sequence's random numbers have in common."""
    return _mix(_mix(np.zeros(np.shape(seeds), np.uint64), seeds), choices)


def uniforms(keys: NDArray[np.uint64], positions: ArrayLike) -> NDArray[np.float32]:
    """Numbers in [0, 1) that depend on the arguments alone."""
    return (_mix(keys, positions) >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _mix(state: NDArray[np.uint64], counter: ArrayLike) -> NDArray[np.uint64]:
    """SplitMix64's mixing."""
    state = state + np.array(counter, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
