"""`/v1/messages` and its `count_tokens`"""

from functools import partial

from tailrace.api.anthropic.conversation import as_chat_body
from tailrace.api.anthropic.reply import MessageReply
from tailrace.api.anthropic.schemas import CountTokensBody, MessagesBody
from tailrace.api.dialect.body import errors_renamed
from tailrace.api.generation import Generation, Json, RequestBuilder
from tailrace.api.openai import chat, tokens
from tailrace.api.openai.schemas import validate_body

_NAMES = {
    "stop": "stop_sequences",
    "structured_outputs": "output_config.format",
    "response_format": "output_config.format",
}


async def prepare(builder: RequestBuilder, fields: object, request_id: str) -> Generation:
    body = validate_body(fields, MessagesBody)
    model = builder.models.find(body.model)
    with errors_renamed(_NAMES):
        translate = partial(as_chat_body, body, stop=body.stop_sequences)
        request = await chat.prepare_request(
            builder,
            await builder.processor.threads.run(translate),
            model,
            f"msg_{request_id}",
            shorten_output=True,
            max_tokens=body.max_tokens,
        )
    reply = MessageReply(request, builder.tokenizer, body.stream, model.name, request_id)
    return Generation([request], reply)


async def count_tokens(builder: RequestBuilder, fields: object) -> Json:
    body = validate_body(fields, CountTokensBody)
    builder.models.find(body.model)

    def count() -> int:
        return len(tokens.encode_whole(builder, as_chat_body(body).chat(), "messages"))

    return {"input_tokens": await builder.processor.threads.run(count)}
