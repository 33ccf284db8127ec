"""Makes the drafter that a configuration names."""

from tailrace_workers.execution.eagle_runner import EagleRunner
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.speculation.draft_model import DraftEngine, ModelDrafter
from tailrace_workers.speculation.drafter import Drafter
from tailrace_workers.speculation.eagle import EagleDrafter
from tailrace_workers.speculation.ngram import NgramDrafter
from tailrace_workers.speculation.policy import relative_cost


def make_drafter(
    config: EngineConfig, draft_engine: DraftEngine | None, eagle: EagleRunner | None
) -> Drafter:
    speculation, ranks = config.speculation, config.tensor_parallel_size
    assert speculation
    # A drafter runs on one rank, while the target's step is divided among all.
    if speculation.draft_model and draft_engine:
        cost = ranks * relative_cost(speculation.draft_model.shape, config.shape)
        return ModelDrafter(draft_engine, cost)
    if speculation.eagle and eagle:
        return EagleDrafter(eagle, ranks * relative_cost(speculation.eagle.shape, config.shape))
    return NgramDrafter(speculation.ngram_sizes)
