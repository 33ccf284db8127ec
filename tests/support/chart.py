"""Renders the Helm chart, and starts the result on loopback in the way that KubeRay does."""

import contextlib
import secrets
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import yaml

from support.servers import BIN, ROOT, Server, free_port, wait_until

CHART = ROOT / "helm"
API_KEY = "the-charts-key"


def helm(*arguments, values=None):
    command = ["helm", *arguments, "--values", "-"]
    text = yaml.safe_dump(values or {})
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def example_flags(example):
    return [CHART, "--namespace", "llm", "--values", CHART / f"examples/{example}.yaml"]


def render(example, **values):
    """The objects by kind."""
    result = helm("template", "demo", *example_flags(example), values=values)
    assert result.returncode == 0, result.stderr
    return {found["kind"]: found for found in yaml.safe_load_all(result.stdout) if found}


def node_groups(rayservice):
    cluster = rayservice["spec"]["rayClusterConfig"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def container(group):
    (only,) = group["template"]["spec"]["containers"]
    return only


def serve_config(rayservice):
    return yaml.safe_load(rayservice["spec"]["serveConfigV2"])


def _start_ray(rayservice, home, port, ports, token):
    """The head pod's `ray start`, without its volumes.

    Confined to loopback, Ray has one node only, so that node gets the worker pods' cores.
    """
    head, workers = node_groups(rayservice)
    cores = workers["replicas"] * int(workers["rayStartParams"]["num-cpus"])
    flags = head["rayStartParams"] | ports | {"num-cpus": cores}
    flags |= {"min-worker-port": 0, "max-worker-port": 0, "ray-client-server-port": free_port()}
    stored = {"TAILRACE_API_KEY": API_KEY}
    variables = {
        entry["name"]: entry["value"] if "value" in entry else stored[entry["name"]]
        for entry in container(head)["env"]
        if not entry.get("value", "").startswith(("/models", "/cache"))
    }
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    for side in ("HAPROXY_METRICS", "HAPROXY_STATS", "FALLBACK_PROXY_HTTP"):
        variables[f"RAY_SERVE_{side}_PORT"] = str(free_port())
    words = [f"--{key}={value}" for key, value in flags.items()]
    start = shlex.join([str(BIN / "ray"), "start", "--head", "--block", *words])
    # Through KubeRay's shell, which must not stand between SIGTERM and Ray.
    return Server(["/bin/bash", "-c", "--", f"ulimit -n hard; {start}"], port, home, **variables)


@contextlib.contextmanager
def running(rayservice):
    """Waits for the start-up probe, then deploys through the dashboard with Ray's token."""
    port, token = free_port(), secrets.token_hex()
    ports = {
        name: free_port() for name in ("port", "dashboard-port", "dashboard-agent-listen-port")
    }
    probe_path = container(node_groups(rayservice)[0])["startupProbe"]["httpGet"]["path"]
    probe = f"http://127.0.0.1:{ports['dashboard-agent-listen-port']}{probe_path}"
    applications = f"http://127.0.0.1:{ports['dashboard-port']}/api/serve/applications/"
    authorization = {"Authorization": f"Bearer {token}"}

    def has_started():
        assert server.process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return server.http.get(probe).is_success

    def is_deployed():
        report = server.http.get(applications, headers=authorization).json()
        (application,) = report["applications"].values()
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        time.sleep(0.5)  # Each report costs the controller time that the start needs.
        return application["status"] == "RUNNING"

    # Not pytest's folders: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="tr", ignore_cleanup_errors=True) as folder:
        config = serve_config(rayservice)
        config["http_options"] = {"host": "127.0.0.1", "port": port}
        config["applications"][0]["args"]["data_dir"] = f"{folder}/data"
        server = _start_ray(rayservice, Path(folder), port, ports, token)
        try:
            wait_until(has_started)
            server.http.put(applications, json=config, headers=authorization).raise_for_status()
            wait_until(is_deployed, 400)
            server.wait_until_ready()
            yield server
        except BaseException:
            print(server.log)
            raise
        finally:
            server.kill()
