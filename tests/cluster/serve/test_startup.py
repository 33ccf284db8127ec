"""Starts that fail or are interrupted."""

import socket
import subprocess
import sys
import time

import pytest

from support.servers import BIN, ROOT, tailrace_serve, wait_until


def test_the_builder_names_an_unknown_key_in_one_line():
    code = "from tailrace.serve import build_app; build_app({'model': 'm', 'max_modle_len': 5})"
    first, *_, last = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stderr.splitlines()
    cause = "unknown key 'max_modle_len' (did you mean 'max_model_len'?)"
    assert first.endswith(f"Tailrace cannot start: {cause}")
    # Serve reports this kind of error without a traceback.
    assert last == f"ray.serve.exceptions.RayServeException: {cause}"


def test_the_command_exits_when_the_engine_cannot_load(tiny_copy):
    (tiny_copy / "model.safetensors").write_bytes(b"version https://git-lfs")
    with tailrace_serve(tiny_copy) as server:
        assert server.process.wait(300) == 1
        (line,) = [line for line in server.log.splitlines() if line.startswith("tailrace: error")]
        assert "model.safetensors is damaged or incomplete" in line
        assert server.log.count("Tailrace cannot start") == 1, "a final cause was tried again"
        assert "Traceback" not in server.log
        assert wait_until(lambda: not server.processes(), 30)


@pytest.mark.parametrize(
    ("flags", "words"), [([], "no such folder"), (["--max-num-seqs", "many"], "max_num_seqs")]
)
def test_the_command_refuses_in_one_line(flags, words):
    with tailrace_serve("/no/such/model", *flags) as server:
        assert server.process.wait(300) == 1
        (line,) = [line for line in server.log.splitlines() if " is starting " not in line]
        assert words in line


def test_ctrl_c_while_the_command_starts_ray(tiny):
    with tailrace_serve(tiny) as server:
        raylet, *_ = wait_until(lambda: server.programs("raylet"))
        raylet.suspend()
        time.sleep(1)  # By then Ray waits for it in C++, for 30 s.
        assert server.press_ctrl_c(seconds=20) == 0
        assert wait_until(lambda: not server.processes(), 30)


def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [BIN / "tailrace", "serve", "/no/such/model", "--port", port]
        config = tmp_path / "config.yaml"
        config.write_text(
            (ROOT / "configs/llama.yaml").read_text().replace("port: 8000", f"port: {port}")
        )
        for attempt in (command, [sys.executable, "-m", "tailrace.serve", config]):
            done = subprocess.run(attempt, capture_output=True, text=True)
            (line,) = done.stderr.splitlines()
            assert done.returncode == 1
            assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in line


def test_a_side_port_in_use_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with tailrace_serve(tiny, RAY_SERVE_FALLBACK_PROXY_HTTP_PORT=port) as server:
            assert server.process.wait(300) == 1
            assert f"cannot listen on 127.0.0.1:{port}" in server.log.splitlines()[-1]
            assert "Traceback" not in server.log
