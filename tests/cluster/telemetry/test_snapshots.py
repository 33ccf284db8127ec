"""Adding up the metrics of several routers."""

import random

from prometheus_client import CollectorRegistry, Gauge, Histogram

from tailrace.telemetry.snapshots import Merged, snapshot


def merged(*registries):
    families = [family for registry in registries for family in snapshot(registry.collect())]
    return [sample for family in Merged(families, []).collect() for sample in family.samples]


def test_histograms_stay_cumulative_whatever_their_buckets():
    rng = random.Random(0)
    for _ in range(50):
        registries, observed = [CollectorRegistry() for _ in range(3)], {"0": [], "1": []}
        for registry in registries:
            edges = rng.choice([[1, 5, 10], [1, 5, 10, 20, 100], [2, 10]])
            histogram = Histogram("h", "", ["engine"], registry=registry, buckets=edges)
            for engine in rng.choices("01", k=rng.randrange(9)):
                observed[engine].append(rng.randrange(30))
                histogram.labels(engine).observe(observed[engine][-1])
        samples = merged(*registries)
        for engine, values in observed.items():
            own = [s for s in samples if s.labels["engine"] == engine and s.name == "h_bucket"]
            counts = {float(sample.labels["le"]): sample.value for sample in own}
            assert list(counts) == sorted(counts)
            assert list(counts.values()) == sorted(counts.values())
            assert counts.get(10, 0) == sum(value <= 10 for value in values)
            assert max(counts.values(), default=0) == len(values)


def test_gauges_are_added_only_where_each_router_has_a_part():
    names = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc", "tailrace_model_idle")
    registries = CollectorRegistry(), CollectorRegistry()
    for registry, value in zip(registries, (1, 2), strict=True):
        for name in names:
            Gauge(name, "", registry=registry).set(value)
    assert [sample.value for sample in merged(*registries)] == [3, 2, 1]
