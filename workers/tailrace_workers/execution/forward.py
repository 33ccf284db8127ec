"""One rank's forward pass over the step that is in its input buffers."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tailrace_kernels.backend import Recorder, Replay, SelectRows
from tailrace_kernels.cache import KVCache
from tailrace_kernels.lora import LoraSlots
from tailrace_workers.execution.input_buffers import BatchSize, InputBuffers
from tailrace_workers.models.decoder import Decoder


class ForwardPass:
    def __init__(
        self, model: Decoder, cache: KVCache, inputs: InputBuffers, incoming: Tensor | None
    ) -> None:
        """`incoming` [tokens, width] has the previous stage's output. The first has none."""
        self._model = model
        self._cache = cache
        self._inputs = inputs
        self._incoming = incoming
        self._replay: Replay | None = None

    def record(self, recorder: Recorder, max_tokens: int) -> None:
        """From now on, the backend replays each pass. Only for a rank that is alone."""
        largest = BatchSize(tokens=max_tokens, sequences=1, only_decodes=False)
        self._inputs.load_idle_step(largest)
        self._replay = recorder.record(partial(self._compute, largest))

    def run(self, size: BatchSize, logits_indices: Tensor | None = None) -> Tensor:
        """The hidden states of the rows at `logits_indices`, or of all: [rows, hidden]."""
        if self._replay is None:
            return self._compute(size, partial(_select_rows, logits_indices))
        self._cache.begin_step(self._inputs.batch(size))
        return self._replay(size.tokens, logits_indices)

    def _compute(self, size: BatchSize, select_rows: SelectRows) -> Tensor:
        if self._model.adapters:
            lora, token_slots = self._model.adapters.slots, self._inputs.adapter_slots(size)
            lora.assign(token_slots)
            select_rows = partial(_select_with_slots, select_rows, lora, token_slots)
        if self._incoming is None:
            inputs = self._model.embed(self._inputs.token_ids(size))
        else:
            inputs = self._model.unpack(self._incoming[: size.tokens])
        step = self._cache.begin_step(self._inputs.batch(size))
        return self._model.forward(inputs, step, select_rows)


def _select_with_slots(
    select_rows: SelectRows, lora: LoraSlots, token_slots: Tensor, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The rows that remain take their adapters along."""
    *selected, selected_slots = select_rows([*tensors, token_slots])
    lora.assign(selected_slots)
    return selected


def _select_rows(indices: Tensor | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if indices is None:
        return tensors
    return [tensor.index_select(0, indices) for tensor in tensors]
