"""What a worker group asks of the Ray cluster, and what the cluster lacks for it."""

import math
import os
from typing import Any

import ray

from tailrace.config.model_list import ModelArgs
from tailrace.config.server_args import MAX_ROUTERS, ServerArgs
from tailrace.serve.deployment_spec import DeploymentSpec

# Ranks divide a machine's cores among themselves, so any number fit. This much only keeps them
# off nodes without CPUs, such as a head.
_NOMINAL_CPU = 0.01
_GPUS_PER_ROUTER = 2


def gpus_by_node() -> list[int]:
    nodes = ray.nodes() if ray.is_initialized() else []
    return [int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]]


def choose_device(args: ServerArgs, gpus: list[int]) -> str:
    if args.device != "auto":
        return args.device
    return "cuda" if any(gpus) and args.kernel_backend != "cpu" else "cpu"


def placement(args: ServerArgs, device: str, gpu_share: float = 1) -> dict[str, Any]:
    """One bundle for each stage, so that its tensor-parallel ranks share a node."""
    bundle: dict[str, float] = {"CPU": _NOMINAL_CPU}
    if device == "cuda":
        bundle["GPU"] = args.tensor_parallel_size * gpu_share
    if args.node_resource:
        bundle[args.node_resource] = 1
    return {
        "placement_group_bundles": [dict(bundle) for _ in range(args.pipeline_parallel_size)],
        # GPUs gain from being close, and CPUs from the cores of more machines.
        "placement_group_strategy": "PACK" if device == "cuda" else "SPREAD",
    }


def enough_routers(specs: list[DeploymentSpec]) -> int:
    """They and HAProxy share this node, so they take at most half of its cores."""
    on_gpus = [spec for spec in specs if spec.checkpoint.engine.device == "cuda"]
    gpus = sum(spec.args.most_ranks * spec.gpu_share for spec in on_gpus)
    cores = len(os.sched_getaffinity(0))
    return max(min(math.ceil(gpus / _GPUS_PER_ROUTER), cores // 2, MAX_ROUTERS), 1)


def shortage(models: list[ModelArgs], gpus: list[int]) -> str | None:
    """What keeps the groups from all starting on nodes with these GPUs."""
    on_gpus = [model for model in models if choose_device(model.args, gpus) == "cuda"]
    if lack := next(filter(None, (_shortage_alone(model, gpus) for model in on_gpus)), None):
        return lack
    # Those that start on demand may take turns.
    needed = sum(_gpus_needed(model) for model in on_gpus if model.args.fewest_replicas)
    if round(needed, 4) <= sum(gpus):
        return None
    return (
        f"the models need {needed:g} GPUs together, but the Ray cluster has {sum(gpus)}; add GPUs, "
        "or let small models share one by their gpu_memory_utilization"
    )


def _gpus_needed(model: ModelArgs) -> float:
    ranks = model.args.tensor_parallel_size * model.args.pipeline_parallel_size
    return model.args.initial_replicas * ranks * model.gpu_share


def _shortage_alone(model: ModelArgs, gpus: list[int]) -> str | None:
    tensor, stages = model.args.tensor_parallel_size, model.args.pipeline_parallel_size
    groups, needed = model.args.initial_replicas, _gpus_needed(model)
    usable = sum(count - count % tensor for count in gpus)
    if usable >= needed:
        return None
    sizes = f"{groups} replicas x {stages} pipeline stages x {tensor} tensor-parallel ranks"
    lack = f"{needed:g} GPUs are needed ({sizes}), but the Ray cluster has {sum(gpus)}"
    if usable < sum(gpus):
        lack += f", of which {usable} can be used, since a stage needs its {tensor} on one node"
    return f"{lack}; add GPUs, lower those sizes, or set device to cpu"
