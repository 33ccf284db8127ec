"""Odd values work as meant, or are refused by name."""

import math
import traceback
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from support.batches import echoing_front_end
from tailrace.api.app import create_app
from tailrace.config.server_args import ServerArgs

SECRET = "s3cr3t"
SWITCHES = [key for key, field in ServerArgs.model_fields.items() if field.annotation is bool]
OTHER_KEYS = [key for key in ServerArgs.model_fields if key not in SWITCHES]
JSON_OBJECTS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")


def build(**arguments):
    return ServerArgs(**{"model": "m"} | arguments)


@pytest.mark.parametrize("key", OTHER_KEYS)
def test_no_key_takes_nonsense(key):
    odd = [True, False, np.True_, -1, math.nan, math.inf, {"a": 1}, [True]]
    if key != "allowed_origins":
        odd += ["", " ", "a\0"]
    if ServerArgs.model_fields[key].default != []:
        odd += [[]]
    if key == "max_model_len":
        odd.remove(-1)  # vLLM's word for the default.
    if key in JSON_OBJECTS:
        odd = [value for value in odd if value != {"a": 1}]
    if key == "chat_template":  # Text of any kind. The start reads it.
        odd = [value for value in odd if value not in (" ", "a\0")]
    for value in odd:
        with pytest.raises(ValueError, match=f"^{key}: [^\n;]+$"):
            build(**{key: value})


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("max_model_len", "4096", 4096),
        ("max_model_len", 4096.0, 4096),
        ("max_model_len", np.int64(4096), 4096),
        ("gpu_memory_utilization", "0.5", 0.5),
        ("gpu_memory_utilization", 1, 1),
        ("enforce_eager", "true", True),
        ("enforce_eager", 0, False),
        ("drain_timeout_s", "0", 0),
        ("freeze_timeout_s", 1e308, 1e9),
        ("data_dir", Path("~/my data"), "~/my data"),
        ("served_model_name", ["a b", "c"], ["a b", "c"]),
    ],
)
def test_a_value_in_another_form_works(key, given, meant):
    assert getattr(build(**{key: given}), key) == meant


@pytest.mark.parametrize(
    ("key", "given", "cause"),
    [
        ("max_model_len", True, "must not be a boolean"),
        ("max_model_len", 1.5, "integer"),
        ("max_num_seqs", 2**63, "at most"),
        ("freeze_timeout_s", 1, "greater than or equal to 2"),
        ("served_model_name", " ", "must not be empty"),
        ("served_model_name", ["a", "b\n"], "control characters"),
        ("data_dir", "s3://bucket/data", "URLs"),
        ("data_dir", "$HOME/data", "VARIABLES"),
        ("self", 1, "unknown key"),
    ],
)
def test_a_refusal_has_the_key_and_the_cause(key, given, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        build(**{key: given})
    assert key in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        (["https://App.Example.com/"], ["https://app.example.com"]),
        (["HTTPS://a.com:443", "http://a.com:80/"], ["https://a.com", "http://a.com"]),
        (["http://localhost:3000", "http://[::1]:3000"], None),
        (["*", "null", "file://", "tauri://localhost", "safari-web-extension://AB-12"], None),
        (["https://bücher.de"], ["https://xn--bcher-kva.de"]),
        (['["*"]'], ["*"]),
        (['["https://a.com", "https://b.com/"]'], ["https://a.com", "https://b.com"]),
        (["https://a.com, https://b.com"], ["https://a.com", "https://b.com"]),
        ("*", ["*"]),
        ([""], []),
    ],
)
def test_origins_become_what_browsers_send(given, origins):
    assert build(allowed_origins=given).allowed_origins == (given if origins is None else origins)


@pytest.mark.parametrize(
    "origin",
    ["a.com", "localhost:3000", "//a.com", "https://a.com/app", "https://*.a.com", "[*]", "[1]"],
)
def test_an_origin_that_no_browser_sends_is_refused(origin):
    with pytest.raises(ValueError, match=r"^allowed_origins: .*such as https://"):
        build(allowed_origins=[origin])


def test_a_page_may_call_from_an_origin_that_was_pasted_from_its_address_bar(tiny_parts):
    origins = build(allowed_origins=["https://App.example.com:443/"]).allowed_origins
    app = create_app(echoing_front_end(tiny_parts)[0], allowed_origins=origins)
    reply = TestClient(app).get("/version", headers={"Origin": "https://app.example.com"})
    assert reply.headers["access-control-allow-origin"] == "https://app.example.com"


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"api_key": SECRET}, "TAILRACE_API_KEY"),
        ({"api-key": [SECRET]}, "TAILRACE_API_KEY"),
        ({"VLLM_API_KEY": SECRET}, "TAILRACE_API_KEY"),
        ({f"apiKey:{SECRET}": None}, "TAILRACE_API_KEY"),
        ({"hf_token": SECRET}, "HF_TOKEN"),
        ({"password": SECRET}, "unknown key 'password'"),
        ({"model": None, "password": SECRET}, "'model' is required"),
        ({"revision": {"api_key": SECRET}}, "revision"),
        ({"revision": f"main\napi_key: {SECRET}"}, "line breaks"),
        ({"model": f"https://me:{SECRET}@example.com/org/name"}, "not a URL"),
        ({"dtype": {"api_key": SECRET}}, "dtype"),
        ({"allowed_origins": [f"https://me:{SECRET}@a.com"]}, "without a user"),
    ],
)
def test_a_secret_is_never_echoed(arguments, hint):
    with pytest.raises(ValueError, match=hint) as refusal:
        build(**arguments)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None
