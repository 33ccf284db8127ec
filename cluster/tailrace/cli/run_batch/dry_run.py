"""Checks and counts an input file, without weights."""

import sys
from collections import Counter

from tailrace.api.dry_run import DryRun, check_without_model
from tailrace.batch.files.input_file import InputFile, InputRequest
from tailrace.batch.files.rows import ApiResponse, error_of
from tailrace.batch.run.local import error_response
from tailrace.cli.run_batch.report import plural
from tailrace.config import checkpoint
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import InvalidRequestError
from tailrace.inputs.tokenizer import Tokenizer


async def check(source: InputFile, args: AsyncEngineArgs | None) -> int:
    """Prints each bad line and a summary, and gives the number of bad lines."""
    for _ in source.scan():
        pass
    model = _without_weights(args) if args else None

    async def check_request(request: InputRequest) -> ApiResponse:
        if model:
            status, body = await model.check(request.url, request.body)
            return ApiResponse(status, body)
        return _check_without_model(request)

    bad = 0
    tokens = Counter[str]()
    for request in filter(None, source.requests()):
        outcome = request.error or await check_request(request)
        if error := error_of(outcome):
            bad += 1
            message = error.message.encode(sys.stdout.encoding, "backslashreplace")
            print(f"line {request.line}: {message.decode(sys.stdout.encoding)}")
        elif isinstance(outcome, ApiResponse):
            tokens.update(outcome.body)
    total = len(source.keys)
    print(f"{plural(total, 'request')}: {total - bad:,} valid, {bad:,} invalid.")
    if args:
        print(
            f"The valid ones have {tokens['prompt_tokens']:,} prompt tokens, and ask for up to "
            f"{tokens['max_completion_tokens']:,} output tokens."
        )
    else:
        print("Prompts and model names were not checked: that needs --model.")
    return bad


def _without_weights(args: AsyncEngineArgs) -> DryRun:
    resolved = checkpoint.resolve(args)
    return DryRun(resolved, Tokenizer.of(resolved))


def _check_without_model(request: InputRequest) -> ApiResponse:
    try:
        check_without_model(request.url, request.body)
    except InvalidRequestError as error:
        return error_response(error)
    return ApiResponse(200, {})
