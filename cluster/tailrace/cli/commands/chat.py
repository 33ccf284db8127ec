"""Chat in the terminal, with a server or with a model that is loaded here."""

import argparse
import contextlib
import os
import sys
from typing import Any

from tailrace.cli import flags
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import EngineDeadError, StartupError
from tailrace.http_client import DEFAULT_URL
from tailrace.params import SamplingParams

_SAMPLING_FLAGS = {"temperature": float, "top_p": float, "max_tokens": int, "seed": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hidden = argparse.SUPPRESS
    about = "The model to load or, with --url, a served name."
    parser.add_argument("model", nargs="?", default=hidden, help=about)
    parser.add_argument("--model", "--model-name", default=hidden, help=hidden)
    parser.add_argument("--url", help=f"A server. Without a model, by default {DEFAULT_URL}.")
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Print one reply, and exit.")
    for name, kind in _SAMPLING_FLAGS.items():
        parser.add_argument(flags.with_dashes(f"--{name}"), type=kind, metavar="VALUE")
    flags.add_flags(parser, AsyncEngineArgs, own=("seed", "-q"))


def run(options: argparse.Namespace) -> None:
    try:
        _chat(options)
    except (ValueError, StartupError, EngineDeadError) as error:
        sys.exit(f"tailrace: error: {error}")
    except BrokenPipeError:
        # Python flushes stdout when it exits, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print(file=sys.stderr)


def _chat(options: argparse.Namespace) -> None:
    from tailrace.cli.chat import models, terminal

    sampling: dict[str, Any] = {name: getattr(options, name) for name in _SAMPLING_FLAGS}
    del options.seed  # It is the requests', and not the engine's.
    params = SamplingParams(**sampling)  # Checked before a model is loaded, or a server is asked.
    system = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    with contextlib.ExitStack() as stack:
        model: models.RemoteModel | models.EmbeddedModel
        if options.url or "model" not in options:
            _refuse_engine_flags(options)
            name = getattr(options, "model", None)
            model = models.RemoteModel(options.url or DEFAULT_URL, name, sampling)
        else:
            model = models.EmbeddedModel(flags.read_flags(options, AsyncEngineArgs), params)
            stack.callback(model.close)
        if options.quick is None:
            terminal.chat_loop(model.stream_reply, system)
        else:
            question = {"role": "user", "content": options.quick}
            terminal.print_reply(model.stream_reply, [*system, question])


def _refuse_engine_flags(options: argparse.Namespace) -> None:
    for name in sorted(AsyncEngineArgs.model_fields):
        if name != "model" and name in options:
            flag = flags.with_dashes(f"--{name}")
            raise ValueError(f"{flag} is for a model that is loaded here, not for a server")
