"""Runs the Serve application on a Ray instance of its own, on this machine."""

import contextlib
import logging
import os
import re
import time

from tailrace.config.api_key import read_api_key
from tailrace.config.model_list import ModelArgs
from tailrace.errors import StartupError
from tailrace.serve import ports
from tailrace.serve.deployment_spec import DeploymentSpec, FailedModel
from tailrace.serve.opening_line import log_opening_line
from tailrace.serve.planning import plan
from tailrace.serve.settings import (
    HOOK,
    HOOK_VARIABLE,
    QUIET_LOCAL_RAY,
    SERVE_SETTINGS,
    STOP_MARGIN_SECONDS,
)
from tailrace.serve.supervisor import nothing_to_drain
from tailrace_workers.protocol.config import TransientStartupError

logger = logging.getLogger(__name__)

_SIDE_PORTS = (
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
)


def serve_until_interrupted(models: list[ModelArgs], host: str, port: int) -> None:
    """It leaves Ray's processes running, for `supervise` to end."""
    stop_seconds = max(model.args.drain_timeout_s for model in models) + STOP_MARGIN_SECONDS
    with nothing_to_drain():
        planned = _check(models, host, port)
    _set_ray_variables(port, stop_seconds)
    with nothing_to_drain():  # Anew, since a download by an older hf_xet takes SIGINT over.
        _start_serve(models, host, port)
    from ray import serve

    with contextlib.suppress(KeyboardInterrupt):
        _deploy(planned or plan(models))
        address = f"[{host}]" if ":" in host else host
        logger.info("Listening on http://%s:%d. Press Ctrl-C to stop.", address, port)
        while True:
            time.sleep(3600)
    logger.info("Tailrace is stopping. Another signal stops it at once.")
    client = serve.context._get_global_client()  # `serve.shutdown` would give up after 30 s.
    assert client
    client.shutdown(timeout_s=stop_seconds + STOP_MARGIN_SECONDS)
    logger.info("Tailrace has stopped.")


def _check(
    models: list[ModelArgs], host: str, port: int
) -> list[DeploymentSpec | FailedModel] | None:
    """Refuses a wrong model before Ray starts. Returns the plan, unless it needs a retry."""
    read_api_key()
    ports.probe(host, port)
    for model in models:
        log_opening_line(model.args)
    with contextlib.suppress(TransientStartupError):  # Retries wait until /health answers.
        return plan(models, waits=False)
    return None


def _set_ray_variables(port: int, stop_seconds: float) -> None:
    os.environ["RAY_SERVE_SHUTDOWN_TIER_TIMEOUT_S"] = str(stop_seconds)
    os.environ["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "0"  # No router will follow.
    other_ports = (str(free) for free in ports.free_ports() if free != port)
    side_ports = dict(zip(_SIDE_PORTS, other_ports, strict=False))
    for name, value in {**SERVE_SETTINGS, **QUIET_LOCAL_RAY, **side_ports}.items():
        os.environ.setdefault(name, value)
    for name in _SIDE_PORTS:  # The operator may have named one, and Serve fails with a traceback.
        ports.probe("127.0.0.1", int(os.environ[name]))


def _start_serve(models: list[ModelArgs], host: str, port: int) -> None:
    # Ray reads its settings when it is imported.
    import ray
    from ray import serve

    from tailrace.serve.resources import gpus_by_node, shortage

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    ray.init(address="local", include_dashboard=False)
    if lack := shortage(models, gpus_by_node()):
        raise StartupError(lack)
    serve.start(
        http_options={"host": host, "port": port},
        controller_options={"runtime_env": {"env_vars": {HOOK_VARIABLE: HOOK}}},
    )


def _deploy(planned: list[DeploymentSpec | FailedModel]) -> None:
    from ray import serve

    from tailrace.serve.application import assemble

    try:
        serve.run(assemble(planned), name="tailrace")
    except RuntimeError as error:
        # Serve hands over a replica's error only as the text of its traceback.
        deployments = serve.status().applications["tailrace"].deployments.values()
        report = "\n".join([str(error), *(status.message for status in deployments)])
        causes = re.findall(r"StartupError: (.+)", report)
        raise StartupError(causes[-1] if causes else report) from None
