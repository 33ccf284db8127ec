"""Two routers, a chat model, an embedder that starts on demand, and two models that fail."""

import contextlib
import itertools
import shutil
import subprocess

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import batches
from support.checkpoints import load_oracle
from support.peft_adapters import save_adapter
from support.poolers import save_pooler
from support.servers import BIN, serve_run, wait_until
from support.streams import ENDLESS, Stream, traffic

STORY = {"prompt": "a cat", "seed": 1, "max_tokens": 50, "ignore_eos": True}


@pytest.fixture(scope="module")
def args(long_tiny, tmp_path_factory):
    embedder = save_pooler(tmp_path_factory.mktemp("embedder"), "bert", pooling="mean_tokens")
    torn = shutil.copytree(long_tiny, tmp_path_factory.mktemp("torn") / "model")
    (torn / "model.safetensors").write_bytes(b"torn")
    chat = {"model": long_tiny, "served_model_name": "chat", "enable_lora": True}
    on_demand = {"min_replicas": 0, "downscale_delay_s": 2}
    return {
        "model": None,
        "device": "cpu",
        "kv_cache_memory_bytes": 2**25,
        "standby_ranks": False,
        "allow_runtime_lora_updating": True,
        "num_routers": 2,
        "models": [
            chat | {"max_queued_requests": 4, "max_num_seqs": 8},
            {"model": str(embedder), "served_model_name": "embed", **on_demand},
            {"model": str(torn), "served_model_name": "torn"},
            {"model": "/missing/folder", "served_model_name": "missing"},
        ],
    }


@pytest.fixture(scope="module")
def server(args):
    with serve_run(**args) as server:
        server.wait_until_ready()
        wait_until(lambda: states(server)["chat"] == "ready" and states(server)["torn"] == "failed")
        with batches.client_for(server.url) as server.client:
            yield server


def states(server):
    return {model["name"]: model["state"] for model in server.http.get("/status").json()["models"]}


def routers(server):
    """A client for each, by process id, once both take calls."""

    def find():
        found = {}
        for router in server.http.get("/status").json()["routers"]:
            with contextlib.suppress(psutil.Error):
                ports = {
                    c.laddr.port
                    for c in psutil.Process(router["pid"]).net_connections()
                    if c.status == "LISTEN"
                }
                for port in ports & {*range(30000, 31001)}:
                    found[router["pid"]] = f"http://127.0.0.1:{port}"
        return len(found) == 2 and found

    return wait_until(find)


def counters(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if family.type != "gauge"
    }


def leader(server, model="chat"):
    """Each router connects to a group in its own time, and either may answer."""
    (group,) = wait_until(lambda: [each for each in server.groups() if each["model"] == model])
    return psutil.Process(group["ranks"][0]["pid"])


def test_models_that_fail_say_why_and_harm_no_other(server):
    assert states(server) == {
        "chat": "ready",
        "embed": "idle",
        "torn": "failed",
        "missing": "failed",
    }
    assert [model.id for model in server.client.models.list()] == list(states(server))
    for name, cause in (("torn", "safetensors"), ("missing", "/missing/folder")):
        reply = server.http.post("/v1/completions", json=STORY | {"model": name})
        assert reply.status_code == 503 and cause in reply.text
    assert server.http.post("/v1/completions", json=STORY | {"model": "other"}).status_code == 404
    assert server.http.post("/v1/completions", json=STORY).json()["model"] == "chat"
    report = subprocess.check_output([BIN / "tailrace", "status", "--url", server.url], text=True)
    assert "chat: ready (cpu)\nGROUP" in report and "embed: idle" in report


def test_an_idle_model_starts_for_a_request_and_stops_again(server):
    assert (
        len(server.client.embeddings.create(model="embed", input="a cat").data[0].embedding) == 52
    )
    rank = leader(server, "embed")
    assert server.metric("vllm:prompt_tokens_total", model_name="embed") > 0
    wait_until(lambda: states(server)["embed"] == "idle" and not rank.is_running())
    assert server.metric("tailrace_model_idle", model_name="embed") == 1
    assert server.metric("tailrace_group_restarts_total") == 0


def test_the_limit_on_the_queue_holds_for_both_routers_together(server):
    first, second = routers(server).values()
    body = ENDLESS | {"n": 8, "model": "chat"}
    with contextlib.ExitStack() as stack, httpx.Client(trust_env=False, timeout=60) as http:

        def post(url):
            return stack.enter_context(http.stream("POST", f"{url}/v1/completions", json=body))

        paused = leader(server)
        assert post(first).status_code == 200
        wait_until(
            lambda: all(
                http.get(f"{url}/status").json()["groups"][0]["running"] == 8
                for url in (first, second)
            )
        )
        paused.suspend()
        stack.callback(paused.resume)
        assert [post(url).status_code for url in [first, second] * 3] == [200] * 4 + [503] * 2
        assert server.metric("vllm:num_requests_waiting", model_name="chat") == 32
    wait_until(server.is_idle)


def test_both_routers_answer_for_adapters_files_and_batches(server, long_tiny, tmp_path):
    first, second = routers(server).values()
    save_adapter(tmp_path, load_oracle(long_tiny), strength=0.5)
    body = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    httpx.post(f"{first}/v1/load_lora_adapter", json=body, trust_env=False).raise_for_status()
    names = ["chat", "tuned", "other"]
    lines = [batches.request(n, **STORY, model=name) for n, name in enumerate(names)]
    with batches.client_for(first) as one, batches.client_for(second) as other:
        for submitting, asking in ((one, other), (other, one)):
            job = batches.submit(submitting, lines)
            wait_until(lambda: asking.batches.retrieve(job.id).status == "completed")  # noqa: B023
            job = asking.batches.retrieve(job.id)
            assert batches.ids_of(
                asking.files.content(job.output_file_id).content
            ) == batches.names(2)
            assert job.request_counts.failed == 1
            with pytest.raises(openai.NotFoundError):
                asking.files.retrieve("file-none")


def test_a_routers_death_cuts_only_its_own_streams(server):
    (victim, first), (_, second) = routers(server).items()
    rank, expected = leader(server), Stream(server, **STORY).result()
    body = {"model": "chat", "input": "a cat", "max_output_tokens": 600}
    body["extra_body"] = {"seed": 1, "ignore_eos": True}
    text = server.client.responses.create(**body).output_text
    with batches.client_for(first) as client:
        events = list(
            itertools.islice(client.responses.create(**body, background=True, stream=True), 9)
        )
        rank.suspend()
    before = counters(second)
    # A call that has had no answer yet is sent again. Of four, the paused router gets some.
    psutil.Process(victim).suspend()
    unanswered = [Stream(server, **STORY) for _ in range(4)]
    wait_until(lambda: any(stream.status for stream in unanswered))
    psutil.Process(victim).kill()
    rank.resume()
    assert [stream.join().status for stream in unanswered] == [200] * 4
    assert [stream.result() for stream in unanswered] == [expected] * 4
    with traffic(server, 2, STORY, pause=0.5) as streams:
        after = counters(second)
        assert all(after[series] >= count for series, count in before.items())
        response_id = events[0].response.id
        events += server.client.responses.retrieve(response_id, stream=True, starting_after=8)
        urls = wait_until(lambda: victim not in (found := routers(server)) and found).values()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == text
    wait_until(lambda: f"Taking over the response {response_id}" in server.log)
    assert streams and all(stream.result() == expected for stream in streams)
    assert leader(server) == rank
    for url in urls:
        last = counters(url)
        assert all(last[series] >= count for series, count in after.items())
        assert "tuned" in httpx.get(f"{url}/v1/models", trust_env=False).text


def test_a_change_to_the_list_leaves_the_other_models_serving(server, args):
    rank, old = leader(server), routers(server)
    expected = Stream(server, **STORY).result()
    with traffic(server, 2, STORY, pause=1) as streams:
        renamed = args["models"][1] | {"served_model_name": "new", "min_replicas": None}
        server.redeploy(**args | {"models": [args["models"][0], renamed]})
        wait_until(lambda: not any(map(psutil.pid_exists, old)))
        assert server.client.embeddings.create(model="new", input="a cat").data
    assert all(stream.result() == expected for stream in streams)
    assert leader(server) == rank
    assert states(server) == {"chat": "ready", "new": "ready"}
