"""How many drafts are worth their place in a step."""

from dataclasses import dataclass

from tailrace_workers.protocol.model_shape import ModelShape

_HIGHEST_RATE = 0.95
_PRIOR_RATE = 0.5
_MEMORY = 0.9  # What is left of earlier outcomes after each new one.
_IDLE_MEMORY = 0.97
_PRIOR_WEIGHT = 1.5
# The tokens that make a step twice as long as one token does, by arithmetic.
_DOUBLING_TOKENS = {"float32": 8, "reference": 8, "avx512_bf16": 12, "amx": 40}
_GPU_DOUBLING_TOKENS = 200
_EXPERTS_DIVISOR = 4  # Each further token also reads further experts.
_MIN_GAIN = 1.05  # For the host's work, and the estimate's error.


@dataclass(slots=True)
class Acceptance:
    """A sequence's recent drafts, of those whose predecessors were right."""

    right: float = 0.0
    tried: float = 0.0

    @property
    def rate(self) -> float:
        rate = (self.right + _PRIOR_WEIGHT * _PRIOR_RATE) / (self.tried + _PRIOR_WEIGHT)
        return min(rate, _HIGHEST_RATE)

    def add(self, accepted: int, drafted: int) -> None:
        for index in range(min(accepted + 1, drafted)):
            self.right = self.right * _MEMORY + int(index < accepted)
            self.tried = self.tried * _MEMORY + 1

    def forget_some(self) -> None:
        self.right *= _IDLE_MEMORY
        self.tried *= _IDLE_MEMORY


class DraftPolicy:
    def __init__(
        self, max_drafts: int, drafter_cost: float, shape: ModelShape, arithmetic: str
    ) -> None:
        self.max_drafts = max_drafts
        self._drafter_cost = drafter_cost
        doubling = _DOUBLING_TOKENS.get(arithmetic.partition("+")[0], _GPU_DOUBLING_TOKENS)
        self._doubling_tokens = doubling / (_EXPERTS_DIVISOR if shape.has_experts else 1)

    def count(self, rate: float, sequences: int) -> int:
        """That which gives the most tokens in a given time, if all `sequences` were alike."""
        cost = self._drafter_cost + sequences / (self._doubling_tokens + sequences)
        best, best_speed, tokens = 0, _MIN_GAIN, 1.0
        for count in range(1, self.max_drafts + 1):
            tokens += rate**count
            if (speed := tokens / (1 + cost * count)) > best_speed:
                best, best_speed = count, speed
        return best

    def may_pay(self, sequences: int) -> bool:
        return self.count(_HIGHEST_RATE, sequences) > 0


def relative_cost(drafter: ModelShape, target: ModelShape) -> float:
    """By the weights that a step reads."""
    return _step_weights(drafter) / _step_weights(target)


def _step_weights(shape: ModelShape) -> int:
    for_each_layer = 3 * shape.intermediate_size + 3 * shape.hidden_size
    return shape.hidden_size * (len(shape.layers) * for_each_layer + shape.vocab_size)
