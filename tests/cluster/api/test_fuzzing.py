"""schemathesis, on the routes' own OpenAPI description."""

import subprocess
import sys

from support.api import reciting
from support.families import tokenizer_of


def test_no_generated_request_gets_a_5xx(tiny_parts, tmp_path):
    with reciting((tiny_parts[0], tokenizer_of("qwen3")), tmp_path) as api:
        assert "swagger" in api.http.get("/docs").text
        assert "422" not in api.http.get("/openapi.json").text
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json"]
        command += ["--seed=1", "--max-examples=10", "--phases=examples,fuzzing"]
        command += ["--checks=not_a_server_error", "--generation-database=none", "--no-color"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert api.engines.add_requests
