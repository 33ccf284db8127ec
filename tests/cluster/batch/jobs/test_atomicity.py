"""Each operation of the store happens wholly or not at all, also while its owner changes."""

import asyncio
import contextlib
import errno
import logging
import os
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from support.batches import COMPLETIONS, batch_server, ids_of, jsonl, names, requests, submit
from support.servers import wait_until
from tailrace.batch.jobs import owner
from tailrace.batch.jobs.store import Store


@pytest.fixture
def disk(monkeypatch):
    """While `is_full` is set, every commit to a store fails."""

    class Connection(sqlite3.Connection):
        is_full = False

        def __exit__(self, *error):
            if self.is_full and self.in_transaction:
                self.rollback()
                raise sqlite3.OperationalError("database or disk is full")
            return super().__exit__(*error)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(path, factory=Connection))
    return Connection


@pytest.fixture
def server(tiny_parts, tmp_path, disk):
    with batch_server(tiny_parts, tmp_path) as server:
        yield server


def create_job(client, file):
    return client.batches.create(
        input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h"
    )


def job_after(client, job, rows):
    def look():
        found = client.batches.retrieve(job.id)
        return (found.request_counts.completed >= rows or found.status == "failed") and found

    return wait_until(look, 60)


def output_ids(client, job):
    wait_until(lambda: client.batches.retrieve(job.id).status in ("completed", "failed"), 60)
    ended = client.batches.retrieve(job.id)
    assert (ended.status, ended.error_file_id) == ("completed", None)
    return ids_of(client.files.content(ended.output_file_id).content)


def contents(data_dir):
    return {path.name for path in data_dir.glob("batches/*/file-*")}


def begin_closing(server):
    return asyncio.run_coroutine_threadsafe(server.service.close(), server.engines.loop)


def test_a_job_whose_file_is_being_deleted_is_refused_or_runs(server, monkeypatch):
    file = server.client.files.create(file=jsonl(requests(2)), purpose="batch")
    add_job = Store.add_job

    def lose_the_race(store, job):
        store.delete_file(file.id)
        return add_job(store, job)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "add_job", lose_the_race)
        with pytest.raises(openai.NotFoundError, match="no file"):
            create_job(server.client, file)
    assert not server.client.batches.list().data

    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            file = server.client.files.create(file=jsonl(requests(2)), purpose="batch")
            creation = pool.submit(create_job, server.client, file)
            server.client.files.delete(file.id)
            with contextlib.suppress(openai.NotFoundError):
                assert output_ids(server.client, creation.result()) == names(2)


def test_a_download_outlives_the_deletion_of_its_file(server, monkeypatch):
    file = server.client.files.create(file=b"content", purpose="batch")
    url = f"{server.url}/v1/files/{file.id}/content"
    assert httpx.get(url, headers={"Range": "bytes=3-"}).content == b"tent"
    open_content = Store.open_content

    def open_and_delete(store, file_id):
        content = open_content(store, file_id)
        store.delete_file(file_id)
        return content

    monkeypatch.setattr(Store, "open_content", open_and_delete)
    assert httpx.get(url).content == b"content"
    assert httpx.get(url).status_code == 404


def test_a_call_that_cannot_commit_changes_nothing(server, disk, tmp_path):
    client = server.client
    job = job_after(client, submit(client, requests(3, slow={1})), rows=2)
    file = client.files.create(file=jsonl(requests(1)), purpose="batch")
    before = client.files.list().data, client.batches.list().data, contents(tmp_path)
    disk.is_full = True
    for call in (
        lambda: client.files.create(file=b"x", purpose="batch"),
        lambda: client.files.delete(file.id),
        lambda: create_job(client, file),
        lambda: client.batches.cancel(job.id),
    ):
        with pytest.raises(openai.InternalServerError, match="disk is full"):
            call()
        assert (client.files.list().data, client.batches.list().data, contents(tmp_path)) == before
    disk.is_full = False
    server.engines.release()
    assert output_ids(client, job) == names(3)
    assert client.files.content(file.id).content == jsonl(requests(1))


def test_results_that_cannot_be_committed_leave_no_copy(server, disk, tmp_path, monkeypatch):
    update_job = Store.update_job
    left = []

    def fail_once(store, job, outputs=()):
        disk.is_full = bool(outputs) and not left
        try:
            update_job(store, job, outputs)
        finally:
            if disk.is_full:
                disk.is_full = False
                left.append(contents(tmp_path))

    monkeypatch.setattr(Store, "update_job", fail_once)
    job = submit(server.client, requests(3))
    assert output_ids(server.client, job) == names(3)
    assert left == [{job.input_file_id}]


def test_deleting_needs_no_more_space_than_the_store_has(server, tmp_path):
    def sizes():
        return {path.name: path.stat().st_size for path in tmp_path.glob("batches/store.*")}

    generator = random.Random(0)
    filenames = ["a" * generator.choice([5, 300, 3000]) for _ in range(20)]
    files = [server.client.files.create(file=(name, b"x"), purpose="batch") for name in filenames]
    before = sizes()
    assert "store.sqlite-journal" in before
    for file in generator.sample(files, len(files)):
        server.client.files.delete(file.id)
        assert sizes() == before


def test_a_new_server_takes_over_from_one_that_goes_on_running(tiny_parts, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tailrace.batch")
    with batch_server(tiny_parts, tmp_path) as old, ThreadPoolExecutor() as pool:
        job = job_after(old.client, submit(old.client, requests(10, slow={2, 5})), rows=8)
        with batch_server(tiny_parts, tmp_path, holds_slow=False) as new:
            wait_until(lambda: "another server owns it" in caplog.text)
            in_the_gap = pool.submit(submit, new.client, requests(3))
            with pytest.raises(TimeoutError):
                in_the_gap.result(0.2)
            for closing in [begin_closing(old), begin_closing(old)]:
                closing.result()
            assert output_ids(new.client, in_the_gap.result()) == names(3)
            assert output_ids(new.client, job) == names(10)
            assert len(new.engines.add_requests) == 2 + 3
            assert not old.engines.held
            for call in (old.client.batches.retrieve, old.client.batches.cancel):
                with pytest.raises(openai.InternalServerError, match="is stopping"):
                    call(job.id)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("is_in_time", [True, False])
def test_an_upload_during_closing_is_kept_or_refused(
    server, tiny_parts, tmp_path, monkeypatch, is_in_time
):
    monkeypatch.setattr(owner, "_UPLOAD_GRACE_SECONDS", 60 if is_in_time else 0)
    content = b"a" * 5_000_000
    form = httpx.Request("POST", "/", files={"file": content}, data={"purpose": "batch"})
    may_end = threading.Event()

    def body():
        yield form.read()[:-100]
        may_end.wait(60)
        yield form.read()[-100:]

    headers = {"content-type": form.headers["content-type"]}
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(
            httpx.post, f"{server.url}/v1/files", content=body(), headers=headers, timeout=60
        )
        wait_until(lambda: contents(tmp_path))
        closing = begin_closing(server)
        with batch_server(tiny_parts, tmp_path) as new:
            if not is_in_time:
                assert not new.client.files.list().data
            may_end.set()
            assert upload.result().status_code == (200 if is_in_time else 503)
            closing.result()
            stored = [new.client.files.content(one.id).content for one in new.client.files.list()]
    assert stored == ([content] if is_in_time else [])
    assert len(contents(tmp_path)) == len(stored)


def test_closing_ends_a_job_whose_last_rows_cannot_be_written(server, monkeypatch):
    job_after(server.client, submit(server.client, requests(4, slow={0, 1})), rows=2)
    is_writing, may_fail = threading.Event(), threading.Event()

    def stall(*_):
        is_writing.set()
        may_fail.wait(60)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", stall)
    loop, (first, second) = server.engines.loop, server.engines.held.values()
    loop.call_soon_threadsafe(server.engines.emit, first, [5], "length")
    assert is_writing.wait(60)
    loop.call_soon_threadsafe(server.engines.emit, second, [5], "length")
    server.client.batches.list()  # Meanwhile the second row is made, and waits for the disk.
    closing = begin_closing(server)
    server.client.batches.list()
    may_fail.set()
    closing.result(10)
