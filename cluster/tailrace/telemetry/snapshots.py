"""Metrics as plain data, which routers exchange and add up."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.registry import Collector

_Labels = tuple[tuple[str, str], ...]
_SUMMED_GAUGES = ("vllm:num_requests_", "tailrace_batch_")
"""Each router has its own part of these. All routers see the same in the others."""


class Family(NamedTuple):
    name: str
    description: str
    kind: str
    samples: list[tuple[str, _Labels, float]]


def snapshot(metrics: Iterable[Metric]) -> list[Family]:
    return [
        Family(
            metric.name,
            metric.documentation,
            metric.type,
            [(one.name, tuple(one.labels.items()), one.value) for one in metric.samples],
        )
        for metric in metrics
    ]


def without_gauges(families: Iterable[Family]) -> list[Family]:
    """What still holds of a router that has gone."""
    return [family for family in families if family.kind != "gauge"]


def merge(families: Iterable[Family]) -> list[Family]:
    heads: dict[str, Family] = {}
    values: dict[str, dict[tuple[str, _Labels], float]] = {}
    for family in families:
        heads.setdefault(family.name, family)
        known = values.setdefault(family.name, {})
        is_summed = family.kind != "gauge" or family.name.startswith(_SUMMED_GAUGES)
        for name, labels, value in family.samples:
            before = known.get((name, labels), 0.0)
            known[name, labels] = before + value if is_summed else max(before, value)
    return [
        head._replace(samples=[(*key, value) for key, value in values[name].items()])
        for name, head in heads.items()
    ]


class Merged(Collector):
    """For prometheus_client's encoders. The series of models that are gone are left out."""

    def __init__(self, families: Iterable[Family], model_names: Iterable[str]) -> None:
        self._families = merge(families)
        self._model_names = {None, *model_names}

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.description, family.kind)
            samples = family.samples
            for name, pairs, value in (
                _by_series(samples) if family.kind == "histogram" else samples
            ):
                if (labels := dict(pairs)).get("model_name") in self._model_names:
                    metric.add_sample(name, labels, value)
            yield metric


def _by_series(samples: list[tuple[str, _Labels, float]]) -> list[tuple[str, _Labels, float]]:
    """A redeploy may have changed the buckets, which must stay in order."""

    def place(sample: tuple[str, _Labels, float]) -> tuple[_Labels, float, str]:
        name, labels, _ = sample
        if labels[-1][0] == "le":
            return labels[:-1], float(labels[-1][1]), name
        return labels, math.inf, name

    return sorted(samples, key=place)
