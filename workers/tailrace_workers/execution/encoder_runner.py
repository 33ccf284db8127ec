"""Loads an encoder, and turns whole inputs into pooled vectors."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.backend import Recorder, Replay, WholeSequences
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution import hardware
from tailrace_workers.execution.compile_log import logged_compiles
from tailrace_workers.execution.start_record import StartRecord
from tailrace_workers.execution.startup import launch_kernels
from tailrace_workers.execution.transfer import upload
from tailrace_workers.execution.weight_source import open_weights
from tailrace_workers.models.encoder import Encoder, EncoderInputs
from tailrace_workers.models.pooling_head import PoolingHead
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.messages import AddChoices
from tailrace_workers.protocol.start_progress import StartProgress

logger = logging.getLogger(__name__)


class EncoderRunner:
    def __init__(
        self, config: EngineConfig, parallel: ParallelState, progress: StartProgress
    ) -> None:
        shape, device = config.shape, parallel.device
        assert shape.encoder and shape.pooling
        self._spec = shape.encoder
        self._pooling = shape.pooling.kind
        progress.begin("opening the weights")
        weights = open_weights(config, parallel.shard, device, on_read=progress.advance)
        dtype = weights.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        name = hardware.backend_name(config.kernel_backend, device)
        uses = KernelUses(
            shape.hidden_size, shape.vocab_size, scales=False, soft_caps=False, samples=False
        )
        progress.begin("loading the weights and the kernels", may_spin=device.type == "cuda")
        with logged_compiles(name, progress.advance, False):
            self.backend = hardware.make_backend(name, device, dtype, parallel.local_ranks, config)
            self._model = Encoder(shape, self.backend, weights, uses)
            self._head = PoolingHead(config, self.backend, weights, uses)
            record = StartRecord(self.backend, config, dtype)
            launch_kernels(self.backend, config, uses, compare=not record.get("kernels_checked"))
            record.add(kernels_checked=1)
        self._recorded: tuple[EncoderInputs, Replay] | None = None
        if isinstance(self.backend, Recorder) and not config.enforce_eager:
            self._record(self.backend, config)
        hardware.return_freed_memory()
        kind = str(dtype).removeprefix("torch.")
        logger.info(
            "Loaded %s: %s weights on the %s backend (%s).", config.model, kind, name, device
        )

    def run(self, requests: Sequence[AddChoices]) -> list[bytes]:
        lengths = [len(request.prompt_token_ids) for request in requests]
        hidden_states = self._forward(self._inputs(requests, lengths))
        pooled = torch.stack([self._pool(rows) for rows in torch.split(hidden_states, lengths)])
        return [row.tobytes() for row in self._head(pooled).cpu().numpy()]

    def progress(self) -> int:
        in_backend = self.backend.progress() if isinstance(self.backend, Recorder) else 0
        return self._model.progress + in_backend

    def _record(self, recorder: Recorder, config: EngineConfig) -> None:
        budget = hardware.largest_token_budget(config, self.backend.device)
        tokens = max(budget, config.max_model_len)
        token_ids, positions, segments = torch.zeros(3, tokens, dtype=torch.int32)
        sequences = WholeSequences(torch.zeros(tokens + 1, dtype=torch.int32), config.max_model_len)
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
