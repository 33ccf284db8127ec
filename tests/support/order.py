"""A pytest plugin that starts the long files first, and marks their tests as slow."""

import pytest

FIRST_FILE = "kernels/cpu/test_kernels.py"
"""It compiles every CPU kernel once, for all later processes, while the other worker compiles
Triton's. Otherwise each rank of the first cluster would compile them too."""

SLOW_FILES = [
    "kernels/gpu/test_compiles.py",
    "cluster/serve/test_failover.py",
    "cluster/serve/test_routers_and_models.py",
    "workers/models/test_accuracy.py",
    "kernels/gpu/test_attention.py",
    "kernels/gpu/test_experts.py",
    "benchmarks/test_gpu_check.py",
    "cluster/serve/test_proxy.py",
    "helm/test_deployed.py",
    "cluster/serve/test_scaling.py",
    "cluster/serve/test_group_start.py",
    "cluster/serve/test_startup.py",
    "cluster/test_llm.py",
    "kernels/cpu/test_other_processors.py",
    "workers/engine/test_liveness.py",
    "workers/engine/test_triton_invariance.py",
    "cluster/batch/run/test_interruptions.py",
    "workers/distributed/test_parallel.py",
    "kernels/gpu/test_quantized.py",
    "workers/engine/test_invariance.py",
    "benchmarks/test_gpu_tune.py",
    "workers/engine/test_speculation.py",
    "workers/models/test_lora.py",
    "kernels/cpu/test_narrow_weights.py",
    "workers/models/test_quantization.py",
    "workers/models/test_families.py",
    "workers/models/test_hub.py",
    "cluster/test_async_llm.py",
    "cluster/test_pooling.py",
    "cluster/api/openai/test_generation.py",
    "cluster/api/openai/test_structured.py",
    "workers/scheduling/test_scheduler.py",
    "workers/execution/test_sampler.py",
    "cluster/batch/jobs/test_jobs.py",
    "cluster/api/openai/test_conversations.py",
    "cluster/api/test_fuzzing.py",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test-fast`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    first, *slow = (config.rootpath / "tests" / name for name in [FIRST_FILE, *SLOW_FILES])
    places = {path: place for place, path in enumerate([first, *slow])}
    if missing := [path for path in places if not path.exists()]:
        raise pytest.UsageError(f"{__file__} lists files that do not exist: {missing}")
    for item in items:
        if item.path in slow:
            item.add_marker("slow")
    items.sort(key=lambda item: places.get(item.path, len(places)))
