"""A model's default sampling settings, and the tokens that end its outputs."""

from pathlib import Path
from typing import Any

from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.config.model_files import read_json
from tailrace.errors import InvalidRequestError, StartupError
from tailrace.params import SamplingParams
from tailrace_workers.protocol.checkpoint_files import fetch_optional

SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""The settings that a generation_config.json may give, with their values where it does not."""

_FILE = "generation_config.json"


def read_generation_config(
    args: AsyncEngineArgs, model: str, revision: str | None
) -> dict[str, Any]:
    """With `vllm`, only the EOS ids of the model's own file count."""
    path = fetch_optional(model, revision, _FILE)
    settings = read_json(path) if path else {}
    if args.generation_config != "auto":
        settings = {"eos_token_id": settings.get("eos_token_id")}
    if args.generation_config not in ("auto", "vllm"):
        given = Path(args.generation_config).expanduser()
        settings |= read_json(given if given.is_file() else given / _FILE)
    overrides = args.override_generation_config or {}
    known = [*SAMPLING_DEFAULTS, "max_new_tokens", "eos_token_id"]
    if unknown := sorted(overrides.keys() - known):
        raise StartupError(
            f"override_generation_config has {unknown[0]!r}, and takes only {', '.join(known)}"
        )
    return settings | overrides


def sets_output_limit(args: AsyncEngineArgs) -> bool:
    """Whether `max_new_tokens` is the operator's. The model's own is only a default."""
    is_own_file = args.generation_config == "auto"
    return not is_own_file or "max_new_tokens" in (args.override_generation_config or {})


def sampling_defaults(model: str, generation: dict[str, Any]) -> SamplingParams:
    settings: dict[str, Any] = {
        name: neutral if generation.get(name) is None else generation[name]
        for name, neutral in SAMPLING_DEFAULTS.items()
    }
    try:
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **settings)
    except InvalidRequestError as error:
        raise StartupError(f"in the generation_config.json of {model}, {error}") from None


def eos_token_ids(
    model: str, stated: object, tokenizer: tuple[str, str | None], vocab_size: int
) -> tuple[int, ...]:
    """Those that the configuration states, and the tokenizer's."""
    ids: list[Any] = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(id_) is int for id_ in ids):
        raise StartupError(f"the eos_token_id of {model} must be token ids, not {stated!r}")
    ids = [*ids, *_eos_of_tokenizer(*tokenizer)]
    return tuple(id_ for id_ in dict.fromkeys(ids) if 0 <= id_ < vocab_size)


def _eos_of_tokenizer(source: str, revision: str | None) -> list[int]:
    """From its files, since engines need it before transformers has been imported."""

    def read(name: str) -> dict[str, Any]:
        path = fetch_optional(source, revision, name, is_usual=False)
        return read_json(path) if path else {}

    config = read("tokenizer_config.json")
    eos = config.get("eos_token") or read("special_tokens_map.json").get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    try:
        if decoder := config.get("added_tokens_decoder"):
            return [int(id_) for id_, token in decoder.items() if token["content"] == text]
        added = read("tokenizer.json").get("added_tokens", []) if text else []
        return [int(token["id"]) for token in added if token["content"] == text]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"cannot load the tokenizer of {source}: {error!r}") from None
