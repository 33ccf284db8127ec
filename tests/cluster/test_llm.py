import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
from tqdm import tqdm

from support.checkpoints import MODEL, ROOT, load_oracle
from support.servers import wait_until
from tailrace import LLM, EngineDeadError, InvalidRequestError, SamplingParams, TokensPrompt

GREEDY = SamplingParams(temperature=0, max_tokens=12)
QUESTION = [{"role": "user", "content": "Name three colours."}]


@pytest.fixture(scope="module")
def llm():
    llm = LLM(model=MODEL, device="cpu")
    yield llm
    llm.shutdown()


def test_chat_gives_the_tokens_of_transformers(llm, pretrained_tokenizer):
    prompt = pretrained_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    ids = prompt["input_ids"]
    expected = load_oracle(MODEL).generate(torch.tensor([ids]), max_new_tokens=12)[0].tolist()
    (output,) = llm.chat(QUESTION, GREEDY)
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected
    assert [one.outputs for one in llm.chat([QUESTION] * 2, GREEDY)] == [output.outputs] * 2


def test_generate_keeps_the_input_order_and_shows_progress(llm, capsys):
    prompts = ["a", {"prompt": "b"}, {"prompt_token_ids": [300]}]
    outputs = llm.generate(
        prompts, [SamplingParams(max_tokens=n, ignore_eos=True) for n in (9, 1, 4)]
    )
    assert [output.prompt for output in outputs] == ["a", "b", None]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 1, 4]
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert printed.out == ""
    assert llm.generate([]) == []


def test_a_bad_prompt_is_named_by_its_place(llm):
    with pytest.raises(InvalidRequestError, match="prompt 1: the prompt is empty"):
        llm.generate(["a", ""])
    with pytest.raises(InvalidRequestError, match="a list of 2"):
        llm.generate(["a", "b"], [GREEDY])


async def test_stream_works_inside_a_running_loop_as_in_a_notebook(llm):
    text = "".join(output.outputs[0].text for output in llm.stream("Hello", GREEDY))
    assert text == llm.generate("Hello", GREEDY)[0].outputs[0].text


def test_leaving_a_stream_aborts_it(llm, caplog):
    caplog.set_level("INFO", "tailrace")
    for _ in llm.stream("Hello", SamplingParams(max_tokens=4000, ignore_eos=True)):
        break
    assert wait_until(lambda: caplog.messages)[0].startswith("Aborted")


def test_a_failed_prompt_aborts_the_others(llm, caplog, monkeypatch):
    caplog.set_level("INFO", "tailrace")
    start = llm._front_end.start_with_stats

    def start_or_fail(request):
        if request.prompt == "bad":
            raise InvalidRequestError("the grammar is too complex")
        return start(request)

    monkeypatch.setattr(llm._front_end, "start_with_stats", start_or_fail)
    with pytest.raises(InvalidRequestError, match="too complex"):
        llm.generate(["Hello", "bad"], SamplingParams(max_tokens=4000, ignore_eos=True))
    assert wait_until(lambda: "Aborted" in caplog.text)


def test_threads_share_one_engine(llm):
    def text(prompt):
        return "".join(output.outputs[0].text for output in llm.stream(prompt, GREEDY))

    prompts = ["One", "Two", "Three", "Four"]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(text, prompts))
    assert texts == [output.outputs[0].text for output in llm.generate(prompts, GREEDY)]


def test_nothing_runs_after_shutdown(tiny):
    llm = LLM(tiny)
    llm.shutdown()
    with pytest.raises(EngineDeadError):
        llm.generate("cat")


def test_the_engine_does_not_outlive_a_killed_script(tiny):
    code = f"import tailrace; llm = tailrace.LLM({str(tiny)!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as script:
        assert script.stdout.readline() == b"\n"
        (engine,) = psutil.Process(script.pid).children()
        script.kill()

    def has_ended():
        try:
            return engine.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(has_ended)


def test_a_thread_goes_on_after_the_script_ends_and_a_fork_is_refused(tiny):
    code = f"""
import os, threading, tailrace
llm = tailrace.LLM({str(tiny)!r})
if os.fork() == 0:
    try:
        llm.generate("cat")
    except RuntimeError as error:
        print("fork" in str(error), flush=True)
    os._exit(0)
os.wait()
def work():
    threading.main_thread().join()
    print(llm.generate("cat")[0].finished)
llm.generate("cat")
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\nTrue\n"


def run_example(name):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name], text=True)


def test_the_sync_example_prints_only_its_reply():
    assert run_example("sync_streaming.py") == "The capital of France is Paris.\n"


def test_the_async_example_prints_the_same_lines_in_both_modes():
    deltas, cumulative = run_example("async_streaming.py").split("--- CUMULATIVE\n")
    assert deltas == "--- DELTA\n" + cumulative
    assert cumulative.startswith("2. Venus\n3. Earth\n")


def test_the_calls_of_a_vllm_script(llm, capsys):
    text = "A prompt that is long enough to fill more than one block of the cache. " * 2
    prompt = TokensPrompt(prompt_token_ids=llm.get_tokenizer().encode(text))
    params = llm.get_default_sampling_params().clone()
    params.max_tokens, params.ignore_eos = 3, True
    (first,) = llm.generate(prompt, params, use_tqdm=partial(tqdm, unit="poem"))
    assert re.search(r"poem.*tokens/s in, \d+ out", capsys.readouterr().err)
    metrics = first.metrics
    assert metrics.num_generation_tokens == 3 and abs(metrics.arrival_time - time.time()) < 600
    assert (
        metrics.queued_ts <= metrics.scheduled_ts < metrics.first_token_ts < metrics.last_token_ts
    )
    assert llm.generate(prompt, params)[0].num_cached_tokens > 0
    assert llm.reset_prefix_cache()
    assert llm.generate(prompt, params)[0].num_cached_tokens == 0


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_kept_traceback_does_not_keep_the_engine(tiny, method):
    before = set(psutil.Process().children())
    llm = LLM(tiny, device="cpu", kernel_backend="reference")
    (engine,) = set(psutil.Process().children()) - before
    with (
        mock.patch("concurrent.futures.Future.result", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as kept,
    ):
        list(getattr(llm, method)("a"))
    del llm
    wait_until(lambda: not engine.is_running(), seconds=20)
    assert kept.tb
