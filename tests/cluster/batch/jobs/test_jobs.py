import contextlib
import dataclasses
import errno
import gzip
import os
import shutil
import sqlite3
import time
from pathlib import Path

import httpx
import openai
import pytest
from openai.types import Batch

from support.batches import (
    CHAT,
    NESTED_LINES,
    batch_server,
    ids_of,
    jsonl,
    names,
    request,
    requests,
    rows_of,
    submit,
    text_of,
)
from support.servers import wait_until
from tailrace.batch.jobs import job_runner, owner, routes
from tailrace_workers.protocol.messages import BACKGROUND

VERSION_1 = Path(__file__).parents[1] / "version_1"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(owner, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(owner, "LOCK_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(owner, "_TICKS_BETWEEN_SWEEPS", 1)
    monkeypatch.setattr(job_runner, "_INITIAL_BACKOFF_SECONDS", 0.05)


@pytest.fixture
def server(tiny_parts, tmp_path):
    with batch_server(tiny_parts, tmp_path) as server:
        yield server


def reaches(server, job, status, completed=None):
    def look():
        with contextlib.suppress(openai.InternalServerError):
            found = server.client.batches.retrieve(getattr(job, "id", job))
            if found.status == status and completed in (None, found.request_counts.completed):
                return Batch.model_validate(found.to_dict(), strict=True)
        return None

    return wait_until(look, 60)


def content(server, file_id):
    return server.client.files.content(file_id).content


def serves_live_traffic(server):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "cat"}).is_success


def metric(server, name, **labels):
    labels["model_name"] = server.front_end.checkpoint.served_names[0]
    return server.front_end.metrics.registry.get_sample_value(f"tailrace_batch_{name}", labels)


def test_a_job_from_upload_to_its_output_and_error_files(server, tmp_path):
    lines = [*requests(20, slow={0}), "broken", request("chat") | {"url": CHAT}, request("p", n=0)]
    assert metric(server, "jobs", status="completed") == 0
    job = submit(server.client, gzip.compress(jsonl(lines)), metadata={"team": "a"})
    assert (job.status, job.expires_at - job.created_at) == ("validating", 24 * 3600)
    wait_until(lambda: metric(server, "requests", state="pending") == 1)
    live = reaches(server, job, "in_progress", completed=19)
    assert live.request_counts.to_dict() == {"total": 23, "completed": 19, "failed": 3}
    assert server.client.batches.list().data[0].request_counts == live.request_counts
    assert metric(server, "jobs", status="in_progress") == 1
    server.client.files.delete(job.input_file_id)

    server.engines.release()
    done = reaches(server, job, "completed", completed=20)
    assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at
    assert done.metadata == {"team": "a"}
    rows = rows_of(content(server, done.output_file_id))
    assert [text_of(row) for row in rows] == [f"say {n}" for n in range(20)]
    assert done.usage.total_tokens == sum(
        r["response"]["body"]["usage"]["total_tokens"] for r in rows
    )
    errors = rows_of(content(server, done.error_file_id))
    assert [row["error"]["line"] for row in errors] == [21, 22, 23]
    assert server.client.files.retrieve(done.output_file_id).purpose == "batch_output"
    assert {one.priority for one in server.engines.add_requests} == {BACKGROUND}

    wait_until(lambda: metric(server, "requests", state="completed") == 0)
    assert metric(server, "jobs", status="completed") == 1
    assert metric(server, "finished_requests_total", outcome="failed") == 3
    wait_until(lambda: len(list(tmp_path.glob("batches/*/*"))) == 2)
    with pytest.raises(openai.ConflictError, match="completed"):
        server.client.batches.cancel(job.id)


def test_cancelling_aborts_requests_and_keeps_finished_rows(server):
    started = [submit(server.client, requests(5, slow={1})) for _ in range(job_runner.JOBS_AT_ONCE)]
    for job in started:
        reaches(server, job, "in_progress", completed=4)
    queued = submit(server.client, requests(5))
    assert server.client.batches.cancel(queued.id).status == "cancelling"
    assert reaches(server, queued, "cancelled").output_file_id is None
    for job in started:
        assert server.client.batches.cancel(job.id).status == "cancelling"
    done = [reaches(server, job, "cancelled", completed=4) for job in started][-1]
    assert ids_of(content(server, done.output_file_id)) == ["0", "2", "3", "4"]
    assert (done.error_file_id, server.engines.held) == (None, {})
    assert server.client.batches.cancel(done.id).cancelled_at == done.cancelled_at
    listed = [job.id for job in server.client.batches.list(limit=2)]
    assert listed == [queued.id, *(job.id for job in reversed(started))]


def test_an_expired_job_lists_what_it_did_not_do(server, monkeypatch):
    monkeypatch.setattr(routes, "_WINDOW_SECONDS", 2)
    policy = {"anchor": "created_at", "seconds": 3600}
    job = submit(server.client, requests(3, slow={1}), output_expires_after=policy)
    done = reaches(server, job, "expired")
    errors = rows_of(content(server, done.error_file_id))
    finished = ids_of(content(server, done.output_file_id)) if done.output_file_id else []
    assert {row["error"]["code"] for row in errors} == {"batch_expired"}
    assert sorted(finished + [row["custom_id"] for row in errors]) == names(3)
    assert "1" not in finished
    assert server.client.files.retrieve(done.error_file_id).expires_at > time.time() + 3000


def test_a_file_with_nothing_to_run_fails_its_job(server, monkeypatch):
    monkeypatch.setattr(job_runner, "MAX_REQUESTS", 3)
    causes = {b"": "is empty", b"[{}, {}]": "JSON array", jsonl(requests(4)): "more than 3"}
    for lines, cause in causes.items():
        (error,) = reaches(server, submit(server.client, lines), "failed").errors.data
        assert cause in error.message
    failed = reaches(server, submit(server.client, requests(2), endpoint=CHAT), "failed")
    assert [(e.code, e.line) for e in failed.errors.data] == [("invalid_url", n) for n in (1, 2)]


def test_a_deeply_nested_line_costs_one_row(server):
    done = reaches(server, submit(server.client, [*NESTED_LINES, request("good")]), "completed")
    assert ids_of(content(server, done.output_file_id)) == ["good"]
    failed = ids_of(content(server, done.error_file_id))
    assert len(failed) == len(NESTED_LINES)
    assert {"prompt 129", "prompt 950", "unknown 950"} <= set(failed)


def test_a_line_that_is_too_heavy_for_http_costs_one_row(server):
    heavy = [request("lists", unknown=[[]] * 2**17), request("escapes", "\n" * 2**22)]
    done = reaches(server, submit(server.client, [*heavy, request("good")]), "completed")
    assert ids_of(content(server, done.output_file_id)) == ["good"]
    failed = rows_of(content(server, done.error_file_id))
    assert [row["error"]["code"] for row in failed] == ["line_too_long"] * 2


def test_a_bad_job_is_refused(server):
    file = server.client.files.create(file=b"x", purpose="batch")
    other = server.client.files.create(file=b"x", purpose="user_data")
    good = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    for change in (
        {"endpoint": "/v1/moderations"},
        {"completion_window": "1y"},
        {"input_file_id": other.id},
        {"input_file_id": 5},
        {"metadata": {"a": 1}},
        {"metadata": {"a": "a" * 513}},
        {"output_expires_after": {"seconds": 3600}},
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.batches.create(**good | change)
        assert refusal.value.param in change
    with pytest.raises(openai.NotFoundError):
        server.client.batches.create(**good | {"input_file_id": "file-none"})
    with pytest.raises(openai.NotFoundError):
        server.client.batches.cancel("batch_none")
    assert not server.client.batches.list().data


def test_a_job_waits_while_the_disk_is_full(server, monkeypatch):
    refusals = []

    def full(*_):
        refusals.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        job = submit(server.client, requests(5))
        wait_until(lambda: len(refusals) > 2)
    assert ids_of(content(server, reaches(server, job, "completed").output_file_id)) == names(5)


def test_a_second_server_serves_live_traffic_and_takes_over(tiny_parts, tmp_path):
    with contextlib.ExitStack() as later:
        with batch_server(tiny_parts, tmp_path) as first:
            job = submit(first.client, requests(10, slow={2, 5}))
            reaches(first, job, "in_progress", completed=8)
            first.client.files.delete(job.input_file_id)
            second = later.enter_context(batch_server(tiny_parts, tmp_path, holds_slow=False))
            assert serves_live_traffic(second)
            with pytest.raises(openai.InternalServerError, match="another server") as refusal:
                second.client.batches.list()
            assert refusal.value.response.headers["retry-after"]
            # Even in the wrong order, a shutdown makes no row.
            first.engines.loop.call_soon_threadsafe(first.front_end.shutdown)
        wait_until(lambda: metric(second, "jobs", status="completed") == 1)
        done = reaches(second, job, "completed")
        assert (ids_of(content(second, done.output_file_id)), done.error_file_id) == (
            names(10),
            None,
        )
        assert len(second.engines.add_requests) == 1 + 2


def test_a_job_waits_for_a_server_of_its_model(tiny_parts, tmp_path):
    with batch_server(tiny_parts, tmp_path) as first:
        job = submit(first.client, requests(2, slow={1}))
        reaches(first, job, "in_progress", completed=1)
    renamed = dataclasses.replace(tiny_parts[0], served_names=["another"]), tiny_parts[1]
    with batch_server(renamed, tmp_path, holds_slow=False) as other:
        reaches(other, submit(other.client, requests(3)), "completed")
        reaches(other, job, "in_progress", completed=1)
        assert len(other.engines.add_requests) == 3


def test_nothing_is_written_until_the_first_upload(tiny_parts, tmp_path):
    with batch_server(tiny_parts, tmp_path / "data", api_key="secret") as server:
        assert server.client.files.list().data == server.client.batches.list().data == []
        assert httpx.get(f"{server.url}/v1/files").status_code == 401
    assert not list(tmp_path.iterdir())


def test_an_unusable_folder_costs_only_these_routes(tiny_parts, tmp_path):
    (tmp_path / "data").write_text("a file")
    with batch_server(tiny_parts, tmp_path / "data") as server:
        with pytest.raises(openai.InternalServerError, match="data_dir: Not a directory"):
            submit(server.client, requests(1))
        assert serves_live_traffic(server)


def restore_version_1(data_dir, *statements):
    shutil.copytree(VERSION_1 / "batches", data_dir / "batches")
    with contextlib.closing(sqlite3.connect(data_dir / "batches/store.sqlite")) as database:
        database.executescript((VERSION_1 / "store.sql").read_text() + ";".join(statements))


@pytest.mark.parametrize("status", ["in_progress", "finalizing", "cancelling"])
def test_a_store_of_version_1_opens_and_its_job_goes_on(tiny_parts, tmp_path, status):
    change = f"status = '{status}', record = replace(record, '\"in_progress\"', '\"{status}\"')"
    restore_version_1(tmp_path, f"UPDATE jobs SET {change}")
    renamed = dataclasses.replace(tiny_parts[0], served_names=["example/model"]), tiny_parts[1]
    with batch_server(renamed, tmp_path, holds_slow=False) as server:
        (job,) = server.client.batches.list()
        done = reaches(server, job, "cancelled" if status == "cancelling" else "completed")
        expected = ["a", "c"] if status == "cancelling" else ["a", "b", "c"]
        assert ids_of(content(server, done.output_file_id)) == expected
        assert ids_of(content(server, done.error_file_id)) == [None, "a"]
        assert len(server.engines.add_requests) == len(expected) - 2
        assert content(server, job.input_file_id) == (VERSION_1 / "in.jsonl").read_bytes()


@pytest.mark.parametrize(("version", "cause"), [(2, "version 2, from a newer"), (0, "missing")])
def test_a_store_that_cannot_be_understood_is_left_alone(tiny_parts, tmp_path, version, cause):
    def snapshot():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    restore_version_1(tmp_path, f"PRAGMA user_version = {version}")
    before = snapshot() | {tmp_path / "batches/lock": b""}
    with batch_server(tiny_parts, tmp_path) as server:
        with pytest.raises(openai.InternalServerError, match=cause):
            server.client.files.list()
        assert serves_live_traffic(server)
    assert snapshot() == before
