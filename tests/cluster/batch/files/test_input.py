import gzip
import io
import json
import os
import sys
import threading
import zipfile

import pytest

from support.batches import (
    CHAT,
    NESTED_LINES,
    ids_of,
    jsonl,
    names,
    request,
    requests,
    rows_of,
    text_of,
)
from tailrace.batch.disk import DiskThread
from tailrace.batch.errors import InputError
from tailrace.batch.files import lines
from tailrace.batch.files.input_file import InputFile

PROMPTS = ["a cat", "one\u2028two\u2029\x85three", "naïve 猫 🐈", "a\r\nb"]
REQUESTS = [request(n, prompt) for n, prompt in enumerate(PROMPTS)]
CLEAN = jsonl(REQUESTS).decode()
WINDOWS = CLEAN.replace("\n", "\r\n")
SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": WINDOWS.encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "PowerShell": WINDOWS.encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n\n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of UTF-16": gzip.compress(WINDOWS.encode("utf-16")),
    "joined gzip": b"".join(gzip.compress(jsonl([one])) for one in REQUESTS),
    "joined with BOMs": b"".join(jsonl([one]).decode().encode("utf-8-sig") for one in REQUESTS),
    "escaped": jsonl([json.dumps(one, separators=(",", ":")) for one in REQUESTS]),
}


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("in.jsonl", CLEAN)
    return content.getvalue()


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(command, way):
    clean = rows_of(command(CLEAN.encode(), output="clean.jsonl").output)
    result = command(SAVED[way])
    assert result.status == 0
    rows = rows_of(result.output)
    assert [text_of(row) for row in rows] == PROMPTS
    assert [row["id"] for row in rows] == [row["id"] for row in clean]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(REQUESTS).encode(), "is a JSON array"),
        (json.dumps(REQUESTS, indent=2).encode("utf-16"), "is a JSON array"),
        (json.dumps(requests(5000)).encode(), "is a JSON array"),
        (jsonl([json.dumps(one, indent=2) for one in REQUESTS]), "pretty-printed"),
        (SAVED["gzip"][:-12], "incomplete gzip"),
        (SAVED["PowerShell"][:-1], "incomplete utf-16"),
        (zipped(), "zip archive"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(command, content, cause):
    result = command(content)
    assert (result.status, result.output, result.loaded) == (2, None, False)
    assert "the input in.jsonl" in result.stderr
    assert cause in result.stderr


BAD_LINES = [
    ('{"custom_id": "torn", "method": "PO', None, "invalid_json_line"),
    ("{", None, "invalid_json_line"),
    ('[{"a": 1}]', None, "invalid_json_line"),
    ("[" * 100_000, None, "invalid_json_line"),
    (request("url") | {"url": "/v1/moderations"}, "url", "invalid_url"),
    (request("get") | {"method": "GET"}, "get", "invalid_method"),
    (request("text") | {"body": "hello"}, "text", "invalid_body"),
    ({"custom_id": "bare"}, "bare", "missing_required_parameter"),
    (request("x") | {"custom_id": 5}, None, "invalid_custom_id"),
    (json.dumps(request("\ud800")), None, "invalid_custom_id"),
    (json.dumps(request("half", "\ud800")), "half", "invalid_request"),
    (request("stream", stream=True), "stream", "streaming_unsupported"),
    (request("long", "cat " * 600), "long", "context_length_exceeded"),
    (request("nan", temperature=float("nan")), "nan", "invalid_request"),
    (request("other", model="other"), "other", "model_not_found"),
    (request(0), "0", "duplicate_custom_id"),
]


def test_each_bad_line_gets_a_row_with_its_number_and_the_rest_run(command):
    result = command([request(0), "", *(line for line, _, _ in BAD_LINES), request(1)])
    first, *bad, last = rows_of(result.output)
    assert result.status == 1
    assert (text_of(first), text_of(last)) == ("say 0", "say 1")
    assert [(row["custom_id"], row["error"]["code"]) for row in bad] == [x[1:] for x in BAD_LINES]
    for number, row in enumerate(bad, 3):
        assert row["error"]["line"] == number
        assert row["error"]["message"].startswith(f"line {number}: ")
    assert "already used on line 1" in bad[-1]["error"]["message"]
    assert bad[-2]["response"]["status_code"] == 404
    assert f"{len(bad) + 2}/{len(bad) + 2}" in result.stderr
    assert len({row["id"] for row in rows_of(result.output)}) == len(bad) + 2


@pytest.mark.parametrize("line", ["{", "[1, 2]", '[{"a": 1}]', '{"custom_id": "a",', "id,prompt"])
def test_a_bad_first_line_is_not_taken_for_another_layout(command, line):
    assert ids_of(command([line, *requests(2)]).output) == [None, *names(2)]


def test_bytes_that_are_not_utf8_fail_only_their_line(command):
    content = jsonl([request(0, "café")]).decode().encode("cp1252") + jsonl([request(1)])
    bad, good = rows_of(command(content).output)
    assert "save the file as UTF-8" in bad["error"]["message"]
    assert text_of(good) == "say 1"


def test_an_overlong_line_is_skipped_to_its_end(command):
    huge, good = rows_of(command([request(0, "a" * lines.MAX_LINE_LENGTH), request(1)]).output)
    assert (huge["error"]["code"], text_of(good)) == ("line_too_long", "say 1")


def test_the_input_may_be_a_pipe(command, tmp_path):
    os.mkfifo(pipe := tmp_path / "in.jsonl")
    threading.Thread(target=pipe.write_bytes, args=[jsonl(requests(3))], daemon=True).start()
    assert ids_of(command().output) == names(3)


@pytest.mark.parametrize("later", [[request(0), request("other")], requests(1)])
def test_an_input_that_changes_during_the_run_is_noticed(tmp_path, later):
    (path := tmp_path / "in.jsonl").write_bytes(jsonl(requests(2)) + b"\n" * 100_000)
    source = InputFile(path)
    list(source.scan())
    path.write_bytes(jsonl(later))
    with pytest.raises(InputError, match="during the run"):
        list(source.requests())
    source.close()


async def digest_of(path, **options):
    """On a thread, as in a run, since the depth of the stack decides which lines parse."""
    source, disk = InputFile(path, **options), DiskThread()
    try:
        await disk.run_incrementally(source.scan())
        assert [request.key for request in source.requests()] == list(source.keys)
    finally:
        await disk.close(source.close)
    return source.digest


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="its recursion limit is another")
async def test_deep_lines_keep_the_keys_that_stored_outputs_have(tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(jsonl(NESTED_LINES))
    assert await digest_of(path) == "9494b65b"


async def test_a_long_line_has_the_same_key_in_a_job(tmp_path):
    long = request(0, unknown=[0.1, 1e-300, float("nan"), 2**256, "猫\n", {"a": [None]}] * 2000)
    (path := tmp_path / "in.jsonl").write_bytes(jsonl([long, long]))
    assert await digest_of(path, http_limits=True) == await digest_of(path)


def test_chat_and_completions_mix_and_rows_have_the_openai_shape(command):
    body = {"messages": [{"role": "user", "content": "a cat"}], "max_tokens": 9}
    chat, completion = rows_of(
        command([request("c") | {"url": CHAT, "body": body}, request(1)]).output
    )
    assert list(chat) == ["id", "custom_id", "response", "error"]
    assert list(chat["response"]) == ["status_code", "request_id", "body"]
    assert (chat["response"]["status_code"], chat["error"]) == (200, None)
    assert chat["response"]["body"]["choices"][0]["message"]["content"].strip() == "a cat"
    assert completion["response"]["body"]["object"] == "text_completion"


def test_a_dry_run_finds_the_same_bad_lines_and_writes_nothing(command):
    result = command([request(0), *(line for line, _, _ in BAD_LINES)], "--dry-run")
    assert (result.status, result.output, result.loaded) == (1, None, False)
    *problems, summary, tokens = result.stdout.splitlines()
    assert problems == [row["error"]["message"] for row in rows_of(command().output)[1:]]
    assert summary == f"{len(BAD_LINES) + 1} requests: 1 valid, {len(BAD_LINES)} invalid."
    assert "7 prompt tokens, and ask for up to 100" in tokens


def test_a_dry_run_without_a_model_checks_what_it_can(command):
    assert command(requests(3), "--dry-run", target=()).status == 0
    result = command([request(0, top_p=3)], "--dry-run", target=())
    assert result.status == 1
    assert result.stdout.startswith("line 1: top_p")
