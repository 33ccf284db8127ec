"""`tailrace chat`"""

import asyncio
import contextlib
import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from support.api import last_prompt, reciting
from support.hosting import hosted
from support.servers import free_port
from tailrace import cli


@pytest.fixture
def chat(monkeypatch, capfd):
    def run(*words, typed=""):
        monkeypatch.setattr(sys, "argv", ["tailrace", "chat", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        cli.main()
        return capfd.readouterr()

    return run


def test_a_conversation_keeps_its_history_until_it_is_cleared(tiny_parts, chat, monkeypatch):
    with reciting(tiny_parts, api_key="k") as api:
        with pytest.raises(SystemExit, match="TAILRACE_API_KEY"):
            chat("--url", api.url)
        monkeypatch.setenv("TAILRACE_API_KEY", "k")
        api.script, typed = "<think>hm</think>c\x1bat", "one\n\ntwo\n/clear\nthree\n"
        printed = chat("--url", f"{api.url}/v1/", "--system-prompt", "be", typed=typed)
        assert (printed.out, printed.err.split()) == ("cat\n" * 3, ["hm"] * 3)
        prompts = [tiny_parts[1].decode(one.prompt_token_ids) for one in api.engines.add_requests]
        assert [prompt.removeprefix("<s>").split() for prompt in prompts] == [
            ["be", "one"],
            ["be", "one", "c\x1bat", "two"],
            ["be", "three"],
        ]
        with pytest.raises(SystemExit, match="maximum context length"):
            chat("--url", api.url, "-q", "cat " * 600)


def test_ctrl_c_hangs_up_on_the_reply_and_the_chat_goes_on(chat, monkeypatch, request):
    app = FastAPI()
    app.get("/v1/models")(lambda: {"data": [{"id": "model"}]})
    conversations = []
    hung_up = threading.Event()

    async def events(text):
        yield f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"
        if text == "endless":
            try:
                await asyncio.Future()
            finally:
                hung_up.set()
        yield "data: [DONE]\n\n"

    @app.post("/v1/chat/completions")
    async def echo(call: Request):
        conversations.append([message["content"] for message in (await call.json())["messages"]])
        return StreamingResponse(events(conversations[-1][-1]))

    def type_lines():
        yield "endless"
        assert hung_up.wait(60)
        yield "next"
        raise EOFError

    class Terminal(io.StringIO):
        def write(self, text):
            super().write(text)
            if text == "endless":
                signal.raise_signal(signal.SIGINT)

    # A shell's background jobs inherit an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    lines = type_lines()
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    with hosted(app) as url, contextlib.redirect_stdout(Terminal()) as terminal:
        chat("--url", url)
    assert terminal.getvalue() == "endless\nnext\n"
    assert conversations == [["endless"], ["endless", "endless", "next"]]


def test_a_cookie_is_sent_back_unchanged_on_every_turn(chat):
    app = FastAPI()
    cookies = []

    @app.get("/v1/models")
    def models():
        return JSONResponse({"data": [{"id": "model"}]}, headers={"Set-Cookie": "node=a/b+c=="})

    @app.post("/v1/chat/completions")
    def reply(call: Request):
        cookies.append(call.headers.get("Cookie"))
        return StreamingResponse(["data: [DONE]\n\n"])

    with hosted(app) as url:
        chat("--url", url, typed="one\ntwo\n")
    assert cookies == ["node=a/b+c=="] * 2


def test_an_embedded_model(tiny, chat):
    # The reference backend has no kernels to compile.
    words = (
        tiny,
        "--device",
        "cpu",
        "--kernel-backend",
        "reference",
        "--seed",
        1,
        "--max-tokens",
        30,
    )
    first, second = chat(*words, typed="cat\n/clear\ncat\n").out.rstrip("\n").partition("\n")[::2]
    assert first == second != ""


def test_mistakes_are_told_in_one_line(chat):
    with pytest.raises(SystemExit, match="cannot reach"):
        chat("--url", f"127.0.0.1:{free_port()}")
    with pytest.raises(SystemExit, match="--dtype is for a model"):
        chat("--url", "127.0.0.1:1", "--dtype", "float32")
    with pytest.raises(SystemExit, match="temperature must be"):
        chat("some/model", "--temperature", "-1")


def test_a_paste_is_one_message(tiny_parts):
    ours, theirs = pty.openpty()
    with reciting(tiny_parts) as api:
        command = [Path(sys.executable).with_name("tailrace"), "chat", "--url", api.url]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:

            def type_after(shown, text):
                seen = b""
                while shown not in seen:
                    seen += os.read(ours, 1)
                os.write(ours, text)

            try:
                type_after(b"> ", b"/help\n")
                type_after(b"/exit", b"one\n\ntwo\nthree")
                type_after(b"three", b"\n")
                type_after(b"cat", b"/exit\n")
                assert process.wait(60) == 0
            finally:
                process.kill()
        assert len(api.engines.add_requests) == 1 and "one\n\ntwo\nthree" in last_prompt(api)
    os.close(ours)
    os.close(theirs)
