"""A mixture of experts as one operation, routing included, so that a step's shapes are static."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from tailrace_kernels.linear import Activation
from tailrace_kernels.weight import LinearWeight, WeightFormat, format_of


class Routing(NamedTuple):
    """How a token's router logits, in float32, choose and weigh its experts.

    1. `scoring` turns the logits into scores.
    2. Experts are ranked by score plus `choice_bias`. Ties go to the lower id, as among groups.
    3. With `groups`, which are equal runs of experts, only those in the `top_groups` can be chosen.
       A group ranks by the sum of its two best.
    4. The `top_k` are weighed by their scores, which `renormalize` makes sum to 1, and then by
       their `expert_scales`.

    A softmax over only the `top_k` logits is the same as a softmax with `renormalize`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1


class ExpertWeights(NamedTuple):
    """In any float type, and with any strides. Under tensor parallelism, `units` are a rank's.

    router: [experts, hidden]
    gate_up: [experts, 2 * units, hidden], each expert's gates and then its values
    down: [experts, hidden, units]
    router_bias, choice_bias, expert_scales: [experts]
    gate_up_bias: [experts, 2 * units]
    down_bias: [experts, hidden]
    """

    router: Tensor
    gate_up: LinearWeight
    down: LinearWeight
    router_bias: Tensor | None = None
    choice_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class ExpertsShape(NamedTuple):
    """All that decides which kernels run. The optional weights must not."""

    experts: int
    hidden: int
    units: int
    routing: Routing
    activation: Activation
    gate_up_format: WeightFormat | None = None
    down_format: WeightFormat | None = None

    @classmethod
    def of(cls, weights: ExpertWeights, routing: Routing, activation: Activation) -> "ExpertsShape":
        experts, hidden, units = weights.down.shape
        formats = format_of(weights.gate_up), format_of(weights.down)
        return cls(experts, hidden, units, routing, activation, *formats)


class Experts(Protocol):
    def __call__(self, rows: Tensor, router_rows: Tensor) -> Tensor:
        """The weighted sum of each token's experts, added in an order that only the token decides.

        All are [tokens, hidden]. The router reads `router_rows`, which in most models are `rows`.
        Padding may hold NaN, which must stay in its own row.
        """
