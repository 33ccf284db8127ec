"""Starts real servers, each with its own Ray on loopback and a temporary home."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import yaml
from huggingface_hub import constants
from prometheus_client.parser import text_string_to_metric_families

from tailrace.serve.ports import free_ports

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def free_port():
    return next(free_ports())


def wait_until(condition, seconds=120):
    """The longer it has waited, the less often it asks: a server that starts needs the cores."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"gave up waiting for {condition}"
        time.sleep(min(0.01 + waited / 10, 0.25))
    return result


def metric_values(http, name, labels):
    """Those of the series that have these labels. Parsing a whole scrape would be slow."""
    lines = [line for line in http.get("/metrics").text.splitlines() if line.startswith(name)]
    return [
        sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


class Server:
    def __init__(self, command, port, home, **variables):
        # Without this file, Ray asks cloud metadata services where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        dropped = ("RAY_ADDRESS", "PYTHONUNBUFFERED")  # The second would hide a missing flush.
        environment = {key: value for key, value in os.environ.items() if key not in dropped}
        environment |= {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HOME": constants.HF_HOME,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
        }
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.home, self._environment = home, environment | variables
        self.process = self._launch(command)
        self._sessions = {self.process.pid}

    def ray_address(self):
        """`auto` could find the Ray of a test that runs beside this one."""
        raylet, *_ = self.programs("raylet")
        return re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]

    def redeploy(self, **args):
        """With these changes to the `args` of configs/llama.yaml."""
        write_config(self.home, self.port, **args)
        self.run(
            [BIN / "serve", "run", "--non-blocking", "--address", self.ray_address(), "config.yaml"]
        )

    def run(self, command):
        """Another command in this server's home, to its end."""
        assert self._launch(command).wait(300) == 0, self.log

    def _launch(self, command):
        with (self.home / "log").open("a") as log:
            return subprocess.Popen(
                # A shell's background jobs inherit an ignored SIGINT. `preexec_fn` would need a
                # fork, which fails if earlier tests have left this process large KV caches.
                ["env", "--default-signal=INT", *command],
                cwd=self.home,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.home / "log").read_text()

    def health(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health", timeout=2).status_code

    def wait_until_ready(self):
        wait_until(lambda: self.health() == 200 or self.process.poll() is not None, 400)
        assert self.process.poll() is None, self.log
        assert self.processes()  # This also notes their sessions, for after a stop.

    def metric(self, name, **labels):
        """Summed over the series that have these labels."""
        values = metric_values(self.http, name, labels)
        assert values, f"there is no metric {name} with {labels}"
        return sum(values)

    def groups(self, state="ready"):
        return [one for one in self.http.get("/status").json()["groups"] if one["state"] == state]

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(f"vllm:{name}") for name in gauges)

    def processes(self):
        """All that this server started and that still run, orphans included."""
        sessions = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    sessions[process] = os.getsid(process.pid)
                    if process.environ().get("HOME") == str(self.home):
                        self._sessions.add(sessions[process])
        # Ray's agents overwrite their environment, so only their session tells whose they are.
        return [process for process, session in sessions.items() if session in self._sessions]

    def programs(self, name):
        return self._processes_where(lambda process: process.name() == name)

    def processes_titled(self, title):
        return self._processes_where(lambda process: title in " ".join(process.cmdline()))

    def process_named(self, title):
        (process,) = self.processes_titled(title)
        return process

    def _processes_where(self, condition):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):  # It may have ended since it was listed.
                if condition(process):
                    found.append(process)
        return found

    def press_ctrl_c(self, seconds):
        os.killpg(self.process.pid, signal.SIGINT)
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            print("Still running:", *self.processes(), sep="\n")
            raise

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.http.close()


@contextlib.contextmanager
def _running(make_command, **variables):
    # Not pytest's folders: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="tr", ignore_cleanup_errors=True) as folder:
        home, port = Path(folder), free_port()
        server = Server(make_command(home, port), port, home, **variables)
        try:
            yield server
        except BaseException:
            print(server.log)
            raise
        finally:
            server.kill()


def write_config(home, port, **args):
    """configs/llama.yaml, with these changes to its `args`."""
    config = yaml.safe_load((ROOT / "configs/llama.yaml").read_text())
    config["http_options"]["port"] = port
    config["proxy_location"] = "HeadOnly"  # Nodes on one machine cannot share a port.
    config["applications"][0]["args"] |= args
    (home / "config.yaml").write_text(yaml.safe_dump(config))


def _configured(command, args):
    def with_config(home, port):
        write_config(home, port, **args)
        return [*command, "config.yaml"]

    return _running(
        with_config,
        RAY_AUTH_TOKEN=secrets.token_hex(),
        RAY_SERVE_HAPROXY_METRICS_PORT=str(free_port()),
        RAY_SERVE_FALLBACK_PROXY_HTTP_PORT=str(free_port()),
    )


def make_serve(**args):
    """What `make serve` runs, with free ports."""
    return _configured([sys.executable, "-m", "tailrace.serve"], args)


def serve_run(on_two_nodes=False, **args):
    """A bare `serve run`, with free ports."""
    if on_two_nodes:
        nodes = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
        return _configured([*nodes, BIN / "serve", "run"], args)
    return _configured([BIN / "serve", "run", "--address", "local"], args)


def tailrace_serve(model, *flags, **variables):
    small = ["--kv-cache-memory-bytes", str(2**25)]

    def command(_, port):
        return [BIN / "tailrace", "serve", str(model), "--port", str(port), *small, *flags]

    return _running(command, **variables)
