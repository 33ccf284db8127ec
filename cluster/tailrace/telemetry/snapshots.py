"""Metrics as plain data, which routers exchange and add up."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from prometheus_client import Metric
from prometheus_client.registry import Collector

_Key = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name and labels."""
_SUMMED_GAUGES = ("vllm:num_requests_", "tailrace_batch_")
"""Each router has its own part of these. All routers see nearly the same in the others."""


class Family(NamedTuple):
    """Routers mostly have the same `keys`, and then their values add up without a look at them."""

    name: str
    description: str
    kind: str
    keys: bytes
    values: bytes

    def samples(self) -> dict[_Key, float]:
        keys = msgspec.msgpack.decode(self.keys, type=list[_Key])
        return dict(zip(keys, np.frombuffer(self.values).tolist(), strict=True))

    def with_samples(self, samples: dict[_Key, float]) -> "Family":
        keys = sorted(samples, key=_place)
        values = np.array([samples[key] for key in keys], float)
        return self._replace(keys=msgspec.msgpack.encode(keys), values=values.tobytes())


def snapshot(metrics: Iterable[Metric]) -> list[Family]:
    return [
        Family(metric.name, metric.documentation, metric.type, b"", b"").with_samples(
            {(one.name, tuple(one.labels.items())): one.value for one in metric.samples}
        )
        for metric in metrics
    ]


def without_gauges(families: Iterable[Family]) -> list[Family]:
    """What still holds of a router that has gone."""
    return [family for family in families if family.kind != "gauge"]


def merge(families: Iterable[Family]) -> list[Family]:
    by_keys: defaultdict[str, dict[bytes, Family]] = defaultdict(dict)
    for family in families:
        values = np.frombuffer(family.values)
        if same := by_keys[family.name].get(family.keys):
            values = _combination(family)(values, np.frombuffer(same.values))
        by_keys[family.name][family.keys] = family._replace(values=values.tobytes())
    return [_merge_different(list(group.values())) for group in by_keys.values()]


class Merged(Collector):
    """For prometheus_client's encoders. The series of models that are gone are left out."""

    def __init__(self, families: Iterable[Family], model_names: Iterable[str]) -> None:
        self._families = merge(families)
        self._model_names = {None, *model_names}

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.description, family.kind)
            for (name, pairs), value in family.samples().items():
                if (labels := dict(pairs)).get("model_name") in self._model_names:
                    metric.add_sample(name, labels, value)
            yield metric


def _combination(family: Family) -> np.ufunc:
    if family.kind != "gauge" or family.name.startswith(_SUMMED_GAUGES):
        return np.add
    return np.minimum if family.name == "tailrace_model_idle" else np.maximum


def _merge_different(families: list[Family]) -> Family:
    first = families[0]
    if len(families) == 1:
        return first
    sources = [family.samples() for family in families]
    keys = sorted({key for source in sources for key in source}, key=_place)
    values = np.array([_values_at(keys, source) for source in sources])
    merged = _combination(first).reduce(values, where=~np.isnan(values), initial=_start(first))
    return first.with_samples(dict(zip(keys, merged.tolist(), strict=True)))


def _start(family: Family) -> float:
    return math.inf if _combination(family) is np.minimum else 0.0


def _values_at(keys: list[_Key], source: dict[_Key, float]) -> list[float]:
    """NaN where it has none. A redeploy may add buckets, which take the count of the one below."""
    values: list[float] = []
    below: tuple[object, float] = None, math.nan
    for key in keys:
        series, edge, _ = _place(key)
        is_bucket = edge < math.inf
        values.append(source.get(key, below[1] if is_bucket and below[0] == series else math.nan))
        below = series, values[-1]
    return values


def _place(key: _Key) -> tuple[tuple[tuple[str, str], ...], float, str]:
    """A histogram's series stay together, with their buckets in order."""
    name, labels = key
    if labels and labels[-1][0] == "le":
        return labels[:-1], float(labels[-1][1]), name
    return labels, math.inf, name
