"""The `quantization` argument: a format to narrow to, or vLLM's name of a checkpoint's method."""

from tailrace.errors import StartupError
from tailrace_workers.protocol.quantization import Method, Quantization

_NARROWINGS = {
    "fp8": "fp8",
    "fp8_per_tensor": "fp8",
    "fp8_per_channel": "fp8",
    "int8": "int8",
    "int4": "int4",
}
_METHODS: dict[str, tuple[Method, ...]] = {
    "fbgemm_fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("marlin", "moe_wna16"), ("awq", "gptq")),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), ("modelopt",)
    ),
}


def methods_named(argument: str | None) -> tuple[Method, ...]:
    return _METHODS.get((argument or "").lower(), ())


def narrowing(model: str, argument: str | None, stored: Quantization | None) -> str | None:
    """What the engine narrows weights to. None if the argument only says what they already are."""
    if argument is None:
        return None
    target, methods = _NARROWINGS.get(argument.lower()), methods_named(argument)
    if not (target or methods):
        raise StartupError(
            f"quantization {argument!r} is not supported; use fp8, int8 or int4 to narrow a 16-bit "
            "checkpoint, or leave it out for a quantised one"
        )
    if stored is None:
        if target is None:
            raise StartupError(
                f"quantization is {argument!r}, but {model} is not quantised; use fp8, int8 or "
                "int4 to narrow it while it loads"
            )
        return target
    if stored.method not in methods and any(each.encoding != target for each in stored.schemes):
        raise StartupError(
            f"quantization is {argument!r}, but {model} is already quantised, by the method "
            f"{stored.method!r}; leave quantization out"
        )
    return None
