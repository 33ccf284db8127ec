"""`tailrace status`"""

import sys

import pytest
from fastapi import FastAPI

from support.hosting import hosted
from tailrace import cli
from tailrace.api.middleware import KeyGuard


@pytest.fixture(scope="module")
def url():
    app = FastAPI()
    app.get("/status")(lambda: {"backend": "cpu", "groups": []})
    with hosted(KeyGuard(app, "secret\n")) as url:
        yield url


@pytest.fixture
def status(url, monkeypatch, capsys):
    def run(key):
        monkeypatch.setenv("TAILRACE_API_KEY", key)
        monkeypatch.setattr(sys, "argv", ["tailrace", "status", "--url", f"{url}/v1/"])
        cli.main()
        return capsys.readouterr().out

    return run


def test_a_key_from_a_file_works_with_its_newline(status):
    assert status("secret\n").startswith("Backend: cpu\n")


@pytest.mark.parametrize("key", ["secret\rmore", "secreté", "secret2"])
def test_a_key_that_does_not_work_is_named_but_never_shown(status, key):
    with pytest.raises(SystemExit, match="TAILRACE_API_KEY") as ending:
        status(key)
    assert "secret" not in ending.value.code
