"""Turns whole inputs into pooled vectors, with an encoder."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.backend import Backend, Recorder, Replay, WholeSequences
from tailrace_workers.execution.transfer import upload
from tailrace_workers.models.encoder import Encoder, EncoderInputs
from tailrace_workers.models.pooling_head import PoolingHead
from tailrace_workers.protocol.messages import AddChoices
from tailrace_workers.protocol.model_shape import ModelShape


class EncoderRunner:
    def __init__(
        self, shape: ModelShape, model: Encoder, head: PoolingHead, backend: Backend
    ) -> None:
        assert shape.encoder and shape.pooling
        self.backend = backend
        self._spec = shape.encoder
        self._pooling = shape.pooling.kind
        self._model = model
        self._head = head
        self._recorded: tuple[EncoderInputs, Replay] | None = None

    def run(self, requests: Sequence[AddChoices]) -> list[bytes]:
        lengths = [len(request.prompt_token_ids) for request in requests]
        hidden_states = self._forward(self._inputs(requests, lengths))
        pooled = torch.stack([self._pool(rows) for rows in torch.split(hidden_states, lengths)])
        return [row.tobytes() for row in self._head(pooled).cpu().numpy()]

    def progress(self) -> int:
        in_backend = self.backend.progress() if isinstance(self.backend, Recorder) else 0
        return self._model.progress + in_backend

    def record_forward(self, recorder: Recorder, tokens: int, max_length: int) -> None:
        token_ids, positions, segments = torch.zeros(3, tokens, dtype=torch.int32)
        sequences = WholeSequences(torch.zeros(tokens + 1, dtype=torch.int32), max_length)
        inputs = EncoderInputs(token_ids, positions, segments, sequences)
        self._recorded = inputs, recorder.record(lambda _: self._model.forward(inputs))

    def _forward(self, inputs: EncoderInputs) -> Tensor:
        if self._recorded is None:
            return self._model.forward(inputs)
        fixed, replay = self._recorded
        tokens, starts = len(inputs.token_ids), inputs.sequences.starts
        fixed.token_ids[:tokens] = inputs.token_ids
        fixed.positions[:tokens] = inputs.positions
        fixed.segments[:tokens] = inputs.segments
        fixed.sequences.starts[: len(starts)] = starts
        return replay(tokens, None)

    def _inputs(self, requests: Sequence[AddChoices], lengths: list[int]) -> EncoderInputs:
        starts = np.cumsum([0, *lengths])
        positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
        boundaries = [each.second_segment or len(each.prompt_token_ids) for each in requests]
        segments = np.minimum(positions >= np.repeat(boundaries, lengths), self._spec.segments - 1)
        token_ids = [token for request in requests for token in request.prompt_token_ids]
        device = self.backend.device
        return EncoderInputs(
            token_ids=upload(token_ids, np.int32, device),
            positions=upload(positions + self._spec.first_position, np.int32, device),
            segments=upload(segments, np.int32, device),
            sequences=WholeSequences(upload(starts, np.int32, device), max(lengths)),
        )

    def _pool(self, rows: Tensor) -> Tensor:
        """Each input apart, so that the order of a sum depends on no other."""
        match self._pooling:
            case "CLS":
                return rows[0]
            case "LAST":
                return rows[-1]
            case "MAX":
                return rows.amax(0)
            case "MEAN":
                return rows.mean(0)
