"""From the vectors that an engine pools to embeddings and scores."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace.errors import EngineDeadError
from tailrace.params import PoolingParams
from tailrace.streaming.collector import Collector
from tailrace_workers.protocol.model_shape import PoolingSpec

Vector = NDArray[np.float32]


async def read_vector(collector: Collector) -> Vector:
    await anext(collector)
    if not collector.pooled:
        raise EngineDeadError("the engine was shut down")
    return np.frombuffer(collector.pooled, np.float32)


def as_embedding(vector: Vector, spec: PoolingSpec, params: PoolingParams) -> Vector:
    vector = vector[: params.dimensions]
    return _normalized(vector) if _activates(spec, params) else vector


def as_scores(
    vectors: Sequence[Vector], queries: int, spec: PoolingSpec, params: PoolingParams
) -> list[float]:
    """For the requests of `scoring_requests`. An embedding model's score is the cosine."""
    if spec.is_score:
        logits = [float(vector[0]) for vector in vectors]
        return [_sigmoid(logit) for logit in logits] if _activates(spec, params) else logits
    units = [_normalized(vector[: params.dimensions]) for vector in vectors]
    return [_dot(units[index % queries], unit) for index, unit in enumerate(units[queries:])]


def _activates(spec: PoolingSpec, params: PoolingParams) -> bool:
    return spec.has_activation if params.use_activation is None else params.use_activation


def _dot(first: Vector, second: Vector) -> float:
    """Not by BLAS, whose order of sums may depend on an array's address."""
    return float(np.multiply(first, second, dtype=np.float64).sum())


def _normalized(vector: Vector) -> Vector:
    return vector / np.float32(max(math.sqrt(_dot(vector, vector)), 1e-12))


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
