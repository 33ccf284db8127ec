"""Rewrites the forms that `vllm serve` takes, and argparse does not, into plain flags."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from tailrace.cli.flags import with_dashes

_DOTTED = re.compile(r"(--[\w-]+|-sc|-cc)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


def plain_words(words: list[str]) -> list[str]:
    """`words` follow `serve`. Raises ValueError, which quotes no value."""
    words, config = _without(words, "--config")
    words, model = _without(words, "--model")
    settings = _read_config(Path(config).expanduser()) if config else {}
    in_file = settings.pop("model", None)
    if any(word.partition("=")[0] == "--api-key" for word in words):
        settings.pop("api_key", None)
    if words and not words[0].startswith("-"):
        if model:
            raise ValueError("give the model once: first, or with --model")
        model, words = words[0], words[1:]
    model = model or in_file or ""
    has_list = settings.get("models") or any(w.partition("=")[0] == "--models" for w in words)
    if not (model or has_list):  # It may come last, so nothing may take several values.
        return [*_as_flags(settings), *_with_dotted_joined(words)]
    # argparse keeps the last value of a flag, so the command line wins over the file.
    return [str(model), *_with_keys_apart([*_as_flags(settings), *_with_dotted_joined(words)])]


def _without(words: list[str], flag: str) -> tuple[list[str], str | None]:
    """The other words, and the flag's value."""
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name == flag and equals:
            return words[:index] + words[index + 1 :], value
        if name == flag:
            if index + 1 == len(words):
                raise ValueError(f"{flag} needs a value")
            return words[:index] + words[index + 2 :], words[index + 1]
    return words, None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise ValueError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:  # Its message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"{path} is not YAML" + (f", at line {mark.line + 1}" if mark else "")
        ) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must map the names of flags to their values")
    if "applications" in content:
        raise ValueError(f"{path} is a file of Ray Serve: start it with `serve run`")
    return {str(key).replace("-", "_"): value for key, value in content.items()}


def _as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for key, value in settings.items():
        flag = with_dashes(f"--{key}")
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif isinstance(value, list):
            words += [flag, *map(_as_text, value)] if value else []
        elif value is not None:
            words.append(f"{flag}={_as_text(value)}")
    return words


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _with_dotted_joined(words: list[str]) -> list[str]:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""
    objects: dict[str, dict[str, Any]] = {}
    plain, rest = [], iter(words)
    for word in rest:
        if not (match := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        flag, path, text = match.groups()
        *parents, key = path.replace("-", "_").split(".")
        target = objects.setdefault(flag, {})
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise ValueError(f"{flag}.{path} is inside a key that already has a value")
        text = next(rest, "") if text is None else text
        try:
            target[key] = json.loads(text)
        except ValueError:
            target[key] = text
    if twice := objects.keys() & {word.partition("=")[0] for word in plain}:
        raise ValueError(f"give {min(twice)} as JSON or by its keys, not both")
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _with_keys_apart(words: list[str]) -> list[str]:
    """`--api-key a b` is `--api-key a --api-key b`."""
    plain: list[str] = []
    for word in words:
        if plain[-2:-1] == ["--api-key"] and not word.startswith("-"):
            plain.append("--api-key")
        plain.append(word)
    return plain
