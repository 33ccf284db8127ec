"""Compiles grammars on other threads, so that no step waits for one."""

import json
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, NamedTuple

from tailrace_workers.protocol.checkpoint_files import fetch_optional
from tailrace_workers.protocol.config import EngineConfig, TransientStartupError
from tailrace_workers.protocol.messages import AddRequest

if TYPE_CHECKING:  # `make gpu-check` runs without llguidance.
    from llguidance import LLMatcher, LLTokenizer

# llguidance cannot be interrupted, and the front end lets through grammars that take seconds. It
# tries only two of those at a time, so they leave threads for the quick ones.
_THREADS = 8
_CACHED_GRAMMARS = 32


class GrammarError(Exception):
    """One sequence's grammar cannot go on."""


class _Compilation(NamedTuple):
    matcher: "Future[LLMatcher]"
    requests: dict[int, AddRequest]
    """Those that wait for it, by sequence id."""


class GrammarCompiler:
    """Holds each request until its grammar has compiled. Its length counts those requests."""

    def __init__(self, vocabulary: "LLTokenizer | str") -> None:
        """In place of a vocabulary, a string says why there is none."""
        self._vocabulary = vocabulary
        # Those that no request waits for, oldest first. Some may still be compiling.
        self._cache: dict[str, Future[LLMatcher]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compilations: dict[str, _Compilation] = {}
        self._grammar_by_sequence: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._grammar_by_sequence)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._grammar_by_sequence

    def add(self, request: AddRequest, grammar: str) -> None:
        if grammar not in self._compilations:
            matcher = self._cache.pop(grammar, None)
            matcher = matcher or self._threads.submit(_compile, self._vocabulary, grammar)
            self._compilations[grammar] = _Compilation(matcher, requests={})
        self._compilations[grammar].requests[request.sequence_id] = request
        self._grammar_by_sequence[request.sequence_id] = grammar

    def wait(self, seconds: float) -> None:
        wait([each.matcher for each in self._compilations.values()], seconds, FIRST_COMPLETED)

    def take_finished(self) -> Iterator[tuple[AddRequest, "Future[LLMatcher]"]]:
        """The requests whose grammar has compiled or failed to. Those of one grammar keep order."""
        finished = [name for name, each in self._compilations.items() if each.matcher.done()]
        for grammar in finished:
            compilation = self._compilations.pop(grammar)
            self._keep(grammar, compilation.matcher)
            for sequence_id, request in compilation.requests.items():
                del self._grammar_by_sequence[sequence_id]
                yield request, compilation.matcher

    def remove(self, sequence_id: int) -> None:
        grammar = self._grammar_by_sequence.pop(sequence_id, None)
        if grammar is None:
            return
        compilation = self._compilations[grammar]
        del compilation.requests[sequence_id]
        if not compilation.requests:
            del self._compilations[grammar]
            if not compilation.matcher.cancel():  # Then a client's retry need not begin again.
                self._keep(grammar, compilation.matcher)

    def _keep(self, grammar: str, matcher: "Future[LLMatcher]") -> None:
        self._cache[grammar] = matcher
        if len(self._cache) > _CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]


def matcher_error(matcher: "LLMatcher") -> str | None:
    if not matcher.is_error():
        return None
    # The lines after the first are the parser's state, with the text so far.
    cause = matcher.get_error().partition("\n")[0]
    return f"the grammar failed: {cause}"


def load_vocabulary(config: EngineConfig) -> "LLTokenizer | str":
    """Not on first use: llguidance holds the GIL meanwhile, which would pause every stream."""
    try:
        return _read_vocabulary(config)
    except TransientStartupError:
        raise
    except Exception as error:
        return f"structured output is not available for this model: {error}"


def _read_vocabulary(config: EngineConfig) -> "LLTokenizer":
    from llguidance import LLTokenizer

    path = fetch_optional(*config.tokenizer_source, "tokenizer.json")
    if path is None:
        raise FileNotFoundError("it has no tokenizer.json")
    # llguidance tokenises forced text, which must come out neither padded nor cut.
    tokenizer = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
    size = config.shape.vocab_size
    # Some tokenizers have added tokens that the model has no embedding for.
    tokenizer["added_tokens"] = [each for each in tokenizer["added_tokens"] if each["id"] < size]
    eos_token_ids = list(config.eos_token_ids)
    return LLTokenizer(json.dumps(tokenizer), n_vocab=size, eos_token=eos_token_ids or None)


def _compile(vocabulary: "LLTokenizer | str", grammar: str) -> "LLMatcher":
    if isinstance(vocabulary, str):
        raise GrammarError(vocabulary)
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    matcher.compute_bitmask()  # The first mask builds much of the lexer, which copies inherit.
    if error := matcher_error(matcher):
        raise GrammarError(error)
    return matcher
