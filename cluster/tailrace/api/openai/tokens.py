"""`/tokenize` and `/detokenize`"""

from tailrace import validation
from tailrace.api.generation import Json, RequestBuilder
from tailrace.api.openai.schemas import DetokenizeBody, TokenizeBody
from tailrace.errors import InvalidRequestError
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.chat import Chat
from tailrace.inputs.processor import Prompt, max_characters, uncut_limit


def _limit(builder: RequestBuilder) -> int:
    """Past the model's length, since callers count tokens to learn by how much to cut a text."""
    return uncut_limit(builder.checkpoint.engine.max_model_len)


def encode_whole(builder: RequestBuilder, prompt: Prompt | Chat, field: str) -> list[int]:
    """Blocks."""
    limit = _limit(builder)
    encoded = builder.processor.encode(prompt, field, limit)
    if encoded is None or len(encoded.token_ids) > limit:
        message = f"{field} has over {limit} tokens, or over {max_characters(limit)} characters"
        raise InvalidRequestError(message, field)
    return encoded.token_ids


async def tokenize(front_end: FrontEnd, body: TokenizeBody) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    prompt: Prompt | Chat
    if body.prompt is None:
        field = "messages"
        prompt = body.as_chat(body.messages, body.add_special_tokens is True, salt=None)
    else:
        field = "prompt"
        prompt = {"prompt": body.prompt, "add_special_tokens": body.add_special_tokens is not False}

    def encode_and_count() -> Json:
        ids = encode_whole(front_end, prompt, field)
        names = front_end.tokenizer.token_names(ids) if body.return_token_strs else None
        return {"count": len(ids), "tokens": ids, "token_strs": names}

    counted = await front_end.processor.threads.run(encode_and_count)
    return counted | {"max_model_len": front_end.max_model_len}


async def detokenize(front_end: FrontEnd, body: DetokenizeBody) -> Json:
    if len(body.tokens) > (limit := _limit(front_end)):
        raise InvalidRequestError(f"tokens must have at most {limit} entries", "tokens")
    vocab_size = front_end.checkpoint.engine.shape.vocab_size

    def decode() -> str:
        return front_end.tokenizer.decode(validation.token_ids("tokens", body.tokens, vocab_size))

    return {"prompt": await front_end.processor.threads.run(decode)}
