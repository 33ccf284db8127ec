"""A rank's place in its group, and its tensor- and pipeline-parallel communication."""

import copy

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store  # Only here with types.
from torch.nn import functional

from tailrace_workers.distributed.communicator import Communicator
from tailrace_workers.distributed.device import choose_device
from tailrace_workers.distributed.pipeline import PipelineTransfers
from tailrace_workers.distributed.sharding import shard_of
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.placement import Placement

_SLICED_SUM_BYTES = 2**20  # An estimate of where the traffic costs more than a second collective.


class ParallelState:
    """For a rank that is alone, every collective is a no-op."""

    def __init__(
        self, config: EngineConfig, placement: Placement | None = None, store: Store | None = None
    ) -> None:
        tp_size, pp_size = config.tensor_parallel_size, config.pipeline_parallel_size
        self.rank = placement.rank if placement else 0
        self.local_ranks = placement.local_ranks if placement else 1
        self.local_group_ranks = placement.local_group_ranks if placement else 1
        self.device = choose_device(config, gpu=placement.gpu if placement else 0)
        self.stage, tp_rank = divmod(self.rank, tp_size)
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == pp_size - 1
        self.is_leader = self.rank == config.leader_rank
        self.shard = shard_of(config, self.rank)
        self._vocab_sizes = [len(shard_of(config, rank).vocabulary) for rank in range(tp_size)]
        self._world_size = config.ranks
        # A sum of two is the same in either order.
        self._sums_in_order = self.device.type == "cpu" or (config.batch_invariant and tp_size > 2)
        self._store = store

        def join(name: str, rank: int, size: int) -> Communicator | None:
            if size == 1:
                return None
            assert placement and store, "a group of several ranks needs a launcher"
            return Communicator(PrefixStore(name, store), rank, size, placement.host, self.device)

        self._tp = join(f"stage {self.stage}", tp_rank, tp_size)
        pp = join(f"tp rank {tp_rank}", self.stage, pp_size)
        self._transfers = PipelineTransfers(pp, self._tp) if pp else None

    def alone(self, config: EngineConfig) -> "ParallelState":
        """For a model that this rank runs by itself, on the same device and cores."""
        state = copy.copy(self)
        state.rank = state.stage = 0
        state.is_first_stage = state.is_last_stage = state.is_leader = True
        state.shard = shard_of(config, rank=0)
        state._store = state._tp = state._transfers = None
        return state

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of this stage."""
        if not self._tp:
            return tensor
        if not self._sums_in_order:
            return self._tp.all_reduce(tensor)
        if self.device.type == "cuda" and tensor.nbytes >= _SLICED_SUM_BYTES:
            return self._tp.sum_by_slices(tensor)
        return self._tp.sum_in_order(tensor)

    def all_gather_logits(self, logits: Tensor) -> Tensor:
        """[rows, this rank's vocabulary] -> [rows, vocabulary]"""
        if not self._tp:
            return logits
        padding = max(self._vocab_sizes) - logits.shape[1]
        shards = self._tp.all_gather(functional.pad(logits, (0, padding)))
        unpadded = [shard[:, :size] for shard, size in zip(shards, self._vocab_sizes, strict=True)]
        return torch.cat(unpadded, dim=1)

    def broadcast_from_leader(self, tensor: Tensor) -> None:
        """In place, on the last stage."""
        if self._tp:
            self._tp.broadcast(tensor)

    def send_next_stage(self, hidden_states: Tensor) -> None:
        assert self._transfers
        self._transfers.send(hidden_states)

    def recv_prev_stage(self, hidden_states: Tensor, next_like: Tensor | None) -> None:
        assert self._transfers
        self._transfers.recv(hidden_states, next_like)

    def min_over_ranks(self, key: str, value: int) -> int:
        return min(map(int, self.gather(key, str(value))))

    def gather(self, key: str, text: str) -> list[str]:
        """Waits for all ranks, through the store. Each key serves once."""
        if self._store is None:
            return [text]
        self._store.set(f"{key} {self.rank}", text)
        return [self._store.get(f"{key} {rank}").decode() for rank in range(self._world_size)]

    def barrier(self, key: str) -> None:
        self.min_over_ranks(key, 0)
