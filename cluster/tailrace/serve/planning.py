"""Reads each model's files, and says what is to be deployed for it. It needs no Ray."""

import dataclasses
import logging
import re
from functools import partial

from tailrace.config import checkpoint
from tailrace.config.model_list import ModelArgs
from tailrace.config.retry import retry_transient
from tailrace.errors import StartupError
from tailrace.serve.deployment_spec import DEFAULT_NAME, DeploymentSpec, FailedModel, digest
from tailrace_workers.protocol.config import TransientStartupError

logger = logging.getLogger(__name__)


def plan(models: list[ModelArgs], waits: bool = True) -> list[DeploymentSpec | FailedModel]:
    """Raises StartupError if no model can be read. With `waits`, it outlasts an outage."""
    planned: list[DeploymentSpec | FailedModel] = []
    for model in models:
        read = partial(_spec, model, models)
        try:
            planned.append(retry_transient(read) if waits else read())
        except StartupError as error:
            if len(models) == 1 or isinstance(error, TransientStartupError):
                raise
            logger.error("%s cannot start: %s", model.names[0], error)
            planned.append(FailedModel(model.names, str(error)))
    failed = [each for each in planned if isinstance(each, FailedModel)]
    if len(failed) == len(planned):
        raise StartupError(failed[0].cause)
    return planned


def _spec(model: ModelArgs, models: list[ModelArgs]) -> DeploymentSpec:
    resolved = checkpoint.resolve(model.args)
    engine = dataclasses.replace(
        resolved.engine, prefault_kv_cache=True, shares_gpu=model.gpu_share < 1
    )
    others = [each.args for each in models if each is not model]
    return DeploymentSpec(
        model.args,
        dataclasses.replace(resolved, engine=engine),
        name=_deployment_name(model),
        gpu_share=model.gpu_share,
        other_ranks=sum(args.most_ranks for args in others),
        may_fail=bool(others) or model.args.fewest_replicas == 0,
    )


def _deployment_name(model: ModelArgs) -> str:
    """It does not depend on the other models, so a change to those leaves its groups running."""
    if not model.is_listed:
        return DEFAULT_NAME
    name = model.names[0]
    return f"{DEFAULT_NAME}-{re.sub('[^A-Za-z0-9]+', '-', name)[-40:]}-{digest(name)[:6]}"
