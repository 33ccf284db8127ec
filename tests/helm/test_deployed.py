"""The chart's CPU example, started as KubeRay starts it, and watched by a real Prometheus."""

import contextlib
import json
import math
import os
import re
import signal
import string
import subprocess

import httpx
import openai
import psutil
import pytest
import yaml

from support import chart
from support.checkpoints import MODEL
from support.servers import BIN, ROOT, free_port, wait_until

pytestmark = [
    pytest.mark.needs("helm", "prometheus", "promtool"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # client.completions
]

MONITORING = ROOT / "monitoring"
ENDLESS = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server():
    args = {"log_format": "json", "enable_lora": True, "speculative_config": {"method": "ngram"}}
    values = {"secrets": {"apiKey": {"name": "key"}}, "args": args}
    with chart.running(chart.render("cpu", drainSeconds=8, **values)["RayService"]) as server:
        yield server


@pytest.fixture
def client(server):
    http = httpx.Client(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=chart.API_KEY, http_client=http
    ) as made:
        yield made


@pytest.fixture
def query(server, tmp_path):
    """Starts Prometheus on monitoring/prometheus.yaml. A query gives its finite values."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    # The same server twice stands in for two releases of one model.
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:{server.port}"], "labels": labels}
        for labels in ({}, {"namespace": "other"})
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]

    def run(expression):
        reply = http.get("/api/v1/query", params={"query": expression})
        assert reply.is_success, reply.text
        values = [float(series["value"][1]) for series in reply.json()["data"]["result"]]
        return [value for value in values if math.isfinite(value)]

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return http.get("/-/ready").is_success

    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with (
        subprocess.Popen(command, cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        try:
            wait_until(is_ready)
            yield run
        finally:
            process.kill()


def log_entries(server, logger):
    lines = [line for line in server.log.splitlines() if line.startswith('{"time"')]
    return [entry for entry in map(json.loads, lines) if entry["logger"] == logger]


def only_rank(server):
    """Its process id."""
    status = server.http.get("/status", headers={"Authorization": f"Bearer {chart.API_KEY}"})
    (rank,) = status.json()["groups"][0]["ranks"]
    return rank["pid"]


def test_the_secrets_key_guards_the_api_but_not_the_metrics(server, client):
    assert server.http.get("/v1/models").status_code == 401
    assert server.metric("tailrace_http_responses_total", status="401") == 1
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(
        model=MODEL, messages=question, temperature=0, max_tokens=12
    )
    assert "Paris" in reply.choices[0].message.content
    assert (
        wait_until(lambda: log_entries(server, "tailrace.requests"))[-1]["request_id"] in reply.id
    )
    assert "France" not in server.log


def test_every_panel_has_data(server, client, query):
    wait_until(lambda: query('up{job="tailrace"}') == [1, 1])

    before = server.metric("vllm:generation_tokens_total")
    flags = "--concurrency 4 --requests 8 --prefix-tokens 32 --prompt-tokens 8 --output-tokens 8"
    bench = [BIN / "tailrace", "bench", "--url", server.url, "--json", "-", *flags.split()]
    variables = os.environ | {"TAILRACE_API_KEY": chart.API_KEY}
    (run,) = json.loads(subprocess.check_output(bench, env=variables))["runs"]
    counted = server.metric("vllm:generation_tokens_total") - before
    assert run["output_tokens"] == counted - 2 == 64  # Two are the warm-up's.

    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 2}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_until(lambda: server.metric("tailrace_batch_jobs", status="completed"))

    rank = only_rank(server)
    with client.completions.create(model=MODEL, prompt="Hi", max_tokens=100, **ENDLESS) as stream:
        next(stream)
        os.kill(rank, signal.SIGKILL)
        assert list(stream)[-1].choices[0].finish_reason == "length"
    wait_until(lambda: query("tailrace_resume_pause_seconds_count") == [1, 1])

    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    chosen = {"namespace": "", "job": "tailrace", "model": MODEL}

    def filled(text):
        return string.Template(text).substitute(chosen, __rate_interval="15m", __range="15m")

    for variable in dashboard["templating"]["list"][1:]:
        selector, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
        series = f'tailrace_healthy_groups{{{label}="{chosen[variable["name"]]}"}}'
        assert query(f"{filled(selector)} and {series}")
    answers = {}
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            answers[panel["title"]] = query(filled(target["expr"]))
            assert answers[panel["title"]], f"{panel['title']}: {target['expr']}"
    assert answers["Healthy groups"] == [1]
    assert any(entry["generation_tokens_per_s"] for entry in log_entries(server, "tailrace.load"))

    (rules,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    for rule in rules["rules"]:
        for selector in re.findall(r"[\w:]+\{.*?\}", rule["expr"]):
            assert query(selector), f"{rule['alert']}: {selector}"


def test_promtool_objects_only_to_the_names_that_vllm_chose(server):
    text = server.http.get("/metrics").text
    check = ["promtool", "check", "metrics"]
    result = subprocess.run(check, input=text, capture_output=True, text=True, check=False)
    inherited = (
        r"vllm:\w+ metric names should not contain ':'"
        r'|vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix'
    )
    objections = result.stderr.splitlines()
    assert objections
    assert [line for line in objections if not re.fullmatch(inherited, line)] == []


def test_the_metrics_page_lists_every_metric(server):
    names = re.findall(r"^# TYPE (\S+)", server.http.get("/metrics").text, re.MULTILINE)
    page = (ROOT / "docs/operate/metrics.md").read_text()
    first_cells = " ".join(re.findall(r"^\|([^|]*)", page, re.MULTILINE))
    listed = re.findall(r"`((?:vllm:|tailrace_)\w+)`", first_cells)
    assert sorted(listed) == sorted(names)


def test_removing_the_pod_drains_its_streams(server, client):
    """It ends the server, so it comes last."""
    rank = psutil.Process(only_rank(server))
    rank.suspend()
    with (
        client.completions.create(model=MODEL, prompt="Hi", max_tokens=4, **ENDLESS) as short,
        client.completions.create(model=MODEL, prompt="Hi", max_tokens=8000, **ENDLESS) as long,
    ):
        server.process.terminate()
        wait_until(lambda: "The router is stopping" in server.log)
        rank.resume()
        assert list(short)[-1].choices[0].finish_reason == "length"
        wait_until(lambda: server.health() == 503)
        with pytest.raises(openai.APIError, match="the server stopped"):
            list(long)
    server.process.wait(60)
