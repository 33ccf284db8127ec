"""The Serve options of the WorkerGroup deployment."""

from typing import Any

from ray import serve
from ray.serve._private.config import DeploymentConfig

from tailrace.serve import autoscaling, resources
from tailrace.serve.deployment_spec import DeploymentSpec
from tailrace.serve.settings import NO_HOOK, STOP_MARGIN_SECONDS
from tailrace.serve.worker_group import WorkerGroup

_SCALING_WINDOW_SECONDS = 5


class _ConfigWithOwnVersion(DeploymentConfig):
    """Serve restarts replicas whose version changes, and would assign a hash of all `args`.

    It has no public way to give a deployment a version of its own.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def bind_groups(spec: DeploymentSpec) -> serve.Application:
    """A redeploy replaces the groups only if `spec.group_version` or the runtime_env changes."""
    args = spec.args
    # Also for a fixed count: Serve restarts replicas whose actor options change.
    variables = {"RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "1", **NO_HOOK}
    groups: serve.Deployment = serve.deployment(
        WorkerGroup,
        name=spec.name,
        # With any change here, Serve also tries a failed start again, and with the new `spec`.
        user_config=args.model_dump(mode="json"),
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": variables}},
        health_check_period_s=0.5,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=args.drain_timeout_s + STOP_MARGIN_SECONDS,
        rolling_update_percentage=1.0,  # A router has no use for groups of another version.
        **_scaling(spec),
        **resources.placement(args, spec.checkpoint.engine.device, spec.gpu_share),
    )
    options: dict[str, Any] = dict(groups._deployment_config) | {"version": spec.group_version}
    groups._deployment_config = _ConfigWithOwnVersion(**options)
    return groups.bind(spec)


def _scaling(spec: DeploymentSpec) -> dict[str, Any]:
    args = spec.args
    # Among several models, those that start on demand may not all fit at once.
    is_deferred = spec.other_ranks and args.fewest_replicas == 0
    if not args.is_autoscaled:
        return {"num_replicas": args.num_replicas}
    return {
        "autoscaling_config": {
            "min_replicas": args.fewest_replicas,
            "initial_replicas": None if is_deferred else args.initial_replicas,
            "max_replicas": args.most_replicas,
            "upscale_delay_s": args.upscale_delay_s,
            "downscale_delay_s": args.downscale_delay_s,
            "look_back_period_s": _SCALING_WINDOW_SECONDS,
            "metrics_interval_s": 1,
            "policy": {"policy_function": autoscaling.policy},
        },
    }
