"""The mappings that a Python caller may give in place of a prompt's text."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Only copied to the output."""
    cache_salt: NotRequired[str]
