"""Puts the Router and each model's WorkerGroup together."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from tailrace.config.model_list import read_models
from tailrace.errors import StartupError
from tailrace.serve import resources
from tailrace.serve.deployment_spec import DeploymentSpec, FailedModel
from tailrace.serve.group_deployment import bind_groups
from tailrace.serve.opening_line import log_opening_line
from tailrace.serve.planning import plan
from tailrace.serve.router import Router
from tailrace.serve.settings import NO_HOOK, STOP_MARGIN_SECONDS
from tailrace.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

_MAX_OPEN_CALLS = 65536  # More than HAProxy lets in, so that only our own queue's limit counts.


def build(args: Mapping[str, Any]) -> serve.Application:
    configure_logging("json" if args.get("log_format") == "json" else "text")
    try:
        models = read_models(args)
        configure_logging(models[0].args.log_format, models[0].args.log_level)
        for model in models:
            log_opening_line(model.args)
        planned = plan(models)
    except (ValueError, StartupError) as error:
        logger.error("Tailrace cannot start: %s", error)
        # The one kind of error that Serve reports without a traceback, and does not retry.
        raise RayServeException(str(error)) from None
    if lack := resources.shortage(models, resources.gpus_by_node()):
        logger.warning("Waiting for nodes to join: %s.", lack)
    return assemble(planned)


def assemble(planned: list[DeploymentSpec | FailedModel]) -> serve.Application:
    models = [_on_device(each) if isinstance(each, DeploymentSpec) else each for each in planned]
    specs = [each for each in models if isinstance(each, DeploymentSpec)]
    args = specs[0].args
    longest_drain = max(spec.args.drain_timeout_s for spec in specs)
    router: serve.Deployment = serve.deployment(
        serve.ingress()(Router),
        num_replicas=args.num_routers or resources.enough_routers(specs),
        ray_actor_options={
            "num_cpus": 0,
            # Other nodes come and go. `data_dir`, and what routers share, is on one node's disk.
            "resources": {"node:__internal_head__": 0.001},
            "runtime_env": {"env_vars": dict(NO_HOOK)},
        },
        # In a redeploy, the old routers serve until the new ones can, if any groups are kept.
        max_surge_percent=100 if any(spec.may_fail or _has_groups(spec) for spec in specs) else 0,
        max_ongoing_requests=_MAX_OPEN_CALLS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=longest_drain + STOP_MARGIN_SECONDS,
    )
    return router.bind(models, {spec.name: bind_groups(spec) for spec in specs})


def _on_device(spec: DeploymentSpec) -> DeploymentSpec:
    device = resources.choose_device(spec.args, resources.gpus_by_node())
    engine = dataclasses.replace(spec.checkpoint.engine, device=device)
    return dataclasses.replace(spec, checkpoint=dataclasses.replace(spec.checkpoint, engine=engine))


def _has_groups(spec: DeploymentSpec) -> bool:
    names: list[Any] = ray.util.list_named_actors() if ray.is_initialized() else []
    return any(spec.group_version in name for name in names)
