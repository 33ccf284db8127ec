import asyncio
import json
import logging
import sys

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from tailrace.telemetry.load_log import log_load
from tailrace.telemetry.logs import configure_logging


@pytest.fixture
def logged_lines(tmp_path, monkeypatch):
    """Reads what has reached the terminal. The loggers are put back afterwards."""
    names = ("tailrace", "tailrace.requests", "tailrace_workers", "tailrace_kernels")
    loggers, terminal = [*map(logging.getLogger, names)], tmp_path / "terminal"
    for logger in loggers:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
    with terminal.open("w") as stream:
        monkeypatch.setattr(sys, "__stderr__", stream)
        yield lambda: terminal.read_text().splitlines()
    for logger in loggers:
        logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("level", "expected"), [("debug", "abc"), ("info", "abc"), ("warning", "c"), ("error", "")]
)
def test_the_level_holds_for_the_router_and_the_ranks(logged_lines, level, expected):
    configure_logging("json", level)
    logging.getLogger("tailrace.requests").debug("a")
    logging.getLogger("tailrace_kernels.x").info("b")
    logging.getLogger("tailrace_workers.x").warning("c")
    assert "".join(json.loads(line)["message"] for line in logged_lines()) == expected


def test_text_logs_keep_a_clients_text_on_one_line(logged_lines):
    configure_logging("text")
    logging.getLogger("tailrace.requests").debug("Finished.")
    logging.getLogger("tailrace.x").warning("%s", "é\nERROR\x1b[2J", extra={"request_id": "a\rb"})
    (line,) = logged_lines()
    assert line.endswith(r" WARNING [a\rb] é\nERROR\x1b[2J")


def test_json_logs_carry_request_ids_and_tracebacks(logged_lines):
    configure_logging("json")
    logging.getLogger("tailrace.x").debug("Noise.")
    extra = {"request_id": 'a"\n', "output_tokens": 3, "level": "mine"}
    logging.getLogger("tailrace.requests").debug("Finished %s.", "well", extra=extra)
    logging.getLogger("tailrace.x").error("Failed.", exc_info=KeyError("cause"))
    finished, failed = map(json.loads, logged_lines())
    assert finished.pop("time").endswith("+00:00")
    assert finished == {
        "level": "DEBUG",
        "logger": "tailrace.requests",
        "message": "Finished well.",
        "request_id": 'a"\n',
        "output_tokens": 3,
    }
    assert "KeyError: 'cause'" in failed["exception"]


async def test_the_load_is_logged_over_all_groups_and_only_while_busy(logged_lines):
    registry = CollectorRegistry()

    def set_in_two_groups(kind, name, *values):
        metric = kind(f"vllm:{name}", name, ["engine"], registry=registry)
        for engine, value in enumerate(values):
            metric.labels(engine).inc(value)
        return metric

    configure_logging("json")
    Gauge("tailrace_healthy_groups", "groups", registry=registry).set(2)
    task = asyncio.create_task(log_load(lambda: asyncio.sleep(0, registry), interval_s=0.01))
    await asyncio.sleep(0.05)
    assert logged_lines() == []

    set_in_two_groups(Counter, "prompt_tokens", 300, 100)
    set_in_two_groups(Counter, "generation_tokens", 20, 20)
    set_in_two_groups(Counter, "prefix_cache_queries", 300, 100)
    set_in_two_groups(Counter, "prefix_cache_hits", 100, 0)
    set_in_two_groups(Gauge, "kv_cache_usage_perc", 0.5, 0.1)
    running = set_in_two_groups(Gauge, "num_requests_running", 3, 4)
    while len(logged_lines()) < 2:
        await asyncio.sleep(0.01)
    first, second, *_ = map(json.loads, logged_lines())
    assert first["message"].endswith("running: 7, waiting: 0, KV cache: 30.0%, prefix hits: 25.0%")
    assert first["prompt_tokens_per_s"] / first["generation_tokens_per_s"] == pytest.approx(10, 0.1)
    assert (second["prompt_tokens_per_s"], second["prefix_hit_percent"]) == (0, 25)

    running.clear()
    lines_while_busy = logged_lines()
    await asyncio.sleep(0.05)
    task.cancel()
    assert logged_lines() == lines_while_busy
