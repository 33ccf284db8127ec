"""The key holds or the start is refused, and no output shows it."""

import sys

import pytest

from tailrace import StartupError, cli
from tailrace.config.api_key import read_api_key, warn_if_open


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    for variable in ("TAILRACE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(variable, raising=False)


def test_vllms_variable_counts_unless_ours_is_set(monkeypatch):
    assert read_api_key() is None
    monkeypatch.setenv("TAILRACE_API_KEY", "")
    assert read_api_key() is None
    monkeypatch.setenv("VLLM_API_KEY", "theirs\n")
    assert read_api_key() == "theirs"
    monkeypatch.setenv("TAILRACE_API_KEY", "ours")
    assert read_api_key() == "ours"


@pytest.mark.parametrize("variable", ["TAILRACE_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("key", [" ", "\n"])
def test_a_blank_key_is_refused(monkeypatch, variable, key):
    monkeypatch.setenv(variable, key)
    with pytest.raises(StartupError, match=f"{variable} is blank"):
        read_api_key()


def test_an_open_address_without_a_key_is_warned_of(caplog):
    for host in ("127.0.0.1", "::1", "localhost", "0.0.0.0", "::", "10.0.0.5", "my-host"):
        warn_if_open(host, 80, None)
        warn_if_open(host, 81, "key")
    warned = [record.args[:2] for record in caplog.records]
    assert warned == [(host, 80) for host in ("0.0.0.0", "::", "10.0.0.5", "my-host")]


@pytest.mark.parametrize(
    "line",
    [
        "serve m --api-key one s3cret --port x",
        "serve m --api_key=s3cret --no-such-flag",
        "serve m --api-keys s3cret",
        "serve m --hf-token=s3cret --no-such-flag",
        "status --api-key s3cret",
        "chat --api-key s3cret",
        "--api-key s3cret serve m",
    ],
)
def test_a_refused_command_does_not_echo_a_secret(monkeypatch, capsys, line):
    monkeypatch.setattr(sys, "argv", ["tailrace", *line.split()])
    with pytest.raises(SystemExit) as ending:
        cli.main()
    said = f"{ending.value} {capsys.readouterr()}"
    assert "error" in said
    assert "s3cret" not in said
