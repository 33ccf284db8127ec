"""`AsyncLLM` on a real engine. Each test has a new event loop, as repeated `asyncio.run` does."""

import asyncio
import logging

import psutil
import pytest

from support.checkpoints import CAT, EOS, EURO_BYTES, MODEL
from tailrace import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    InvalidRequestError,
    RequestOutputKind,
    SamplingParams,
    StartupError,
)

ENDLESS = SamplingParams(max_tokens=400, ignore_eos=True, output_kind=RequestOutputKind.DELTA)


@pytest.fixture(scope="module")
def engine():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=MODEL, device="cpu"))
    yield engine
    engine.shutdown()


async def outputs(engine, prompt="Hello", request_id=None, **settings):
    return [out async for out in engine.generate(prompt, SamplingParams(**settings), request_id)]


async def forced(engine, token, **settings):
    results = await outputs(engine, temperature=0, logit_bias={token: 100}, **settings)
    return results[-1].outputs[0]


def children():
    return set(psutil.Process().children())


async def test_all_kinds_agree(engine):
    settings = {"n": 3, "seed": 1, "logprobs": 2, "prompt_logprobs": 1, "stop": [" the", "."]}
    cumulative, deltas, (final,) = [
        await outputs(engine, "Once upon a time", "r", output_kind=kind, **settings)
        for kind in RequestOutputKind
    ]
    assert cumulative[-1] == final
    assert len({len(choice.token_ids) for choice in final.outputs}) > 1
    assert [position is None for position in final.prompt_logprobs] == [True] + [False] * 3
    assert [delta.prompt_logprobs for delta in deltas[:2]] == [final.prompt_logprobs, None]
    for choice in final.outputs:
        own = [part for delta in deltas for part in delta.outputs if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [position for part in own for position in part.logprobs] == choice.logprobs


@pytest.mark.parametrize(
    ("token", "settings", "expected"),
    [
        (CAT, {"max_tokens": 2}, (" cat cat", 2, "length", None)),
        (CAT, {"max_tokens": 0}, ("", 0, "length", None)),
        (CAT, {"stop": "t c"}, (" ca", 2, "stop", "t c")),
        (CAT, {"stop": "t c", "include_stop_str_in_output": True}, (" cat c", 2, "stop", "t c")),
        (CAT, {"stop": "cat", "min_tokens": 2}, (" cat cat ", 3, "stop", "cat")),
        (CAT, {"stop_token_ids": [CAT]}, ("", 1, "stop", CAT)),
        (EOS, {}, ("", 1, "stop", None)),
        (EOS, {"ignore_eos": True, "max_tokens": 2}, ("", 2, "length", None)),
        (
            EOS,
            {"ignore_eos": True, "max_tokens": 1, "skip_special_tokens": False},
            ("<|im_end|>", 1, "length", None),
        ),
        (EURO_BYTES[0], {"max_tokens": 1}, ("\ufffd", 1, "length", None)),
    ],
)
async def test_endings(engine, token, settings, expected):
    choice = await forced(engine, token, **settings)
    assert (
        choice.text,
        len(choice.token_ids),
        choice.finish_reason,
        choice.stop_reason,
    ) == expected


async def test_a_stalled_reader_loses_nothing_and_delays_nobody(engine):
    settings = {"seed": 3, "logprobs": 1, "max_tokens": 20, "ignore_eos": True}
    delta = SamplingParams(output_kind=RequestOutputKind.DELTA, **settings)
    stalled = engine.generate("Hello", delta)
    first = await anext(stalled)
    (expected,) = (await outputs(engine, **settings))[-1].outputs
    (rest,) = [output async for output in stalled]
    assert first.outputs[0].logprobs + rest.outputs[0].logprobs == expected.logprobs


async def test_abort_gives_a_last_output(engine):
    seen = []
    async for output in engine.generate("Hello", ENDLESS, "r"):
        seen.append(output)
        await engine.abort("r")
    assert (len(seen), seen[-1].finished, seen[-1].outputs[0].finish_reason) == (2, True, "abort")


async def test_abort_while_the_prompt_is_tokenised(engine):
    reading = asyncio.create_task(outputs(engine, request_id="r"))
    await asyncio.sleep(0)
    await engine.abort(["r", "unknown"])
    ((choice,),) = [output.outputs for output in await reading]
    assert (choice.token_ids, choice.finish_reason) == ([], "abort")


async def test_leaving_early_aborts_and_leaving_at_the_end_does_not(engine, caplog):
    caplog.set_level(logging.INFO, "tailrace")
    closed = engine.generate("Hello", ENDLESS, "closed")
    await anext(closed)
    await closed.aclose()

    cancelled = engine.generate("Hello", ENDLESS, "cancelled")
    await anext(cancelled)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await anext(cancelled)

    async for _ in engine.generate("Hello", ENDLESS, "left"):
        break
    async for output in engine.generate("Hello", SamplingParams(max_tokens=2), "left"):
        if output.finished:
            break
    assert (await outputs(engine, request_id="left", max_tokens=1))[-1].finished
    assert caplog.messages == [f"Aborted request {r!r}." for r in ("closed", "cancelled", "left")]


async def test_an_id_in_use_is_refused_without_harm_to_its_holder(engine):
    holder = engine.generate("Hello", ENDLESS, "r")
    await anext(holder)
    with pytest.raises(InvalidRequestError, match="in use"):
        await outputs(engine, request_id="r")
    assert not (await anext(holder)).finished
    await holder.aclose()


async def test_orders_larger_than_the_sockets_buffer(engine):
    prompt = {"prompt_token_ids": list(range(1000, 1800))}
    (final,) = await outputs(
        engine, prompt, n=128, max_tokens=1, output_kind=RequestOutputKind.FINAL_ONLY
    )
    assert [len(choice.token_ids) for choice in final.outputs] == [1] * 128


async def test_shutdown_ends_readers_and_the_process(tiny):
    before = children()
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny))
    stream = engine.generate("cat", ENDLESS)
    await anext(stream)
    engine.shutdown()
    engine.shutdown()
    assert [output.outputs[0].finish_reason async for output in stream] == ["abort"]
    assert children() == before
    with pytest.raises(EngineDeadError, match="shut down"):
        await outputs(engine)


async def test_a_dead_engine_is_an_error_and_no_hang():
    before = children()
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=MODEL))
    stream = engine.generate("Hello", ENDLESS)
    await anext(stream)
    (children() - before).pop().kill()
    with pytest.raises(EngineDeadError):
        _ = [output async for output in stream]
    with pytest.raises(EngineDeadError):
        await outputs(engine)
    engine.shutdown()


def test_a_failed_start_names_the_cause_and_leaves_no_process(tiny_copy):
    before = children()
    (tiny_copy / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="only safetensors"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_copy))
    assert children() == before


async def test_a_conversation_has_the_same_message_in_every_kind(engine):
    question, replies = [{"role": "user", "content": "Name three colours."}], []
    for kind in RequestOutputKind:
        params = SamplingParams(temperature=0, max_tokens=8, output_kind=kind)
        parts = [out.outputs[0].message.content async for out in engine.generate(question, params)]
        replies.append("".join(parts) if kind is RequestOutputKind.DELTA else parts[-1])
    assert replies[0] and replies == replies[:1] * 3
