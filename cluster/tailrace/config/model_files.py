"""Finds a model, and reads its JSON files."""

import json
from pathlib import Path
from typing import Any

from tailrace.errors import StartupError
from tailrace_workers.protocol.checkpoint_files import fetch


def locate(
    model: str, revision: str | None, name: str = "config.json"
) -> tuple[str, str | None, Path]:
    """The absolute folder or the repository, its commit if any, and its file of that name."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"the model {model!r} is a file; give the folder that has {name}")
    is_local = folder.is_dir()
    path = fetch(str(folder) if is_local else model, revision, name)
    if path is None:
        hint = ""
        if fetch(str(folder) if is_local else model, revision, "adapter_config.json"):
            hint = "; it is a LoRA adapter, so serve its base model and name it in lora_modules"
        raise StartupError(f"the model {model!r} has no {name}{hint}")
    if is_local:
        return str(folder.resolve()), None, path
    commit = path.parent.name  # In the Hub's cache, a snapshot's folder is named after it.
    return model, commit, path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, so that a BOM or UTF-16 is detected.
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
