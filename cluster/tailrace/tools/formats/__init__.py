"""How each family of models writes tool calls, in a file for each."""

from collections.abc import Container, Sequence

from tailrace.tools.formats.base import CallFormat
from tailrace.tools.formats.gemma import GEMMA
from tailrace.tools.formats.generic import GENERIC, GENERIC_WITH_MISTRAL_CALLS
from tailrace.tools.formats.glm import GLM
from tailrace.tools.formats.granite import GRANITE
from tailrace.tools.formats.harmony import HARMONY
from tailrace.tools.formats.hermes import HERMES
from tailrace.tools.formats.llama import LLAMA
from tailrace.tools.formats.mistral import MISTRAL_LIST, MISTRAL_NAMED
from tailrace.tools.formats.qwen_xml import QWEN_XML

# Where two share a marker, the one with more signs comes first.
FORMATS = (HARMONY, GEMMA, GRANITE, MISTRAL_NAMED, MISTRAL_LIST, QWEN_XML, GLM, HERMES, LLAMA)


BY_PARSER_NAME = {
    "gemma4": (GEMMA,),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "hermes": (HERMES, GENERIC, GENERIC_WITH_MISTRAL_CALLS),
    "llama3_json": (LLAMA,),
    "mistral": (MISTRAL_LIST, MISTRAL_NAMED, GENERIC_WITH_MISTRAL_CALLS),
    "openai": (HARMONY,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_json": (HERMES,),
    "qwen3_xml": (QWEN_XML,),
}
"""The formats that each of vLLM's parsers reads, the usual one first."""


def format_of(template: str, added_tokens: Container[str], parser: str | None) -> CallFormat:
    """A chat template writes earlier calls as the model was trained to make them."""
    matching = (each for each in FORMATS if all(sign in template for sign in each.signs))
    untold = GENERIC_WITH_MISTRAL_CALLS if MISTRAL_LIST.marker in added_tokens else GENERIC
    found = next(matching, untold)
    named: Sequence[CallFormat] = BY_PARSER_NAME[parser] if parser else [found]
    return found if found in named else named[0]
