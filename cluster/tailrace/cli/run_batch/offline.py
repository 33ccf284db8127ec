"""Runs `tailrace run-batch` on an engine of its own or on a server."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from tailrace.batch.errors import BatchError
from tailrace.batch.files.input_file import InputFile
from tailrace.batch.files.output_file import OutputFile
from tailrace.batch.files.rows import ApiResponse
from tailrace.batch.run.local import LocalClient, default_concurrency
from tailrace.batch.run.metrics import RunMetrics
from tailrace.batch.run.remote import RemoteClient
from tailrace.batch.run.runner import BatchRun, Send
from tailrace.cli.run_batch.report import Report, log, plural
from tailrace.config.engine_args import AsyncEngineArgs, served_names
from tailrace.frontend import embedded

_REMOTE_CONCURRENCY = 512


@dataclass(frozen=True)
class RunOptions:
    input_file: Path
    output_file: Path
    target: AsyncEngineArgs | str
    """An engine to start, or the URL of a server."""
    overwrite: bool = False
    retry_failed: bool = False
    max_concurrency: int | None = None
    retry_timeout: float = 0
    metrics_address: tuple[str, int] | None = None


def run_batch(options: RunOptions) -> int:
    """Returns the number of failed rows. The files are checked before the model loads."""
    # Not one coroutine: the model loads outside the event loop, where Ctrl-C interrupts at once.
    with asyncio.Runner() as loop, contextlib.ExitStack() as stack:
        run = BatchRun(InputFile(options.input_file), OutputFile(options.output_file))
        stack.callback(lambda: loop.run(run.close()))
        loop.run(run.lock_output())
        registry = CollectorRegistry()
        if options.metrics_address:
            host, port = options.metrics_address
            _serve_metrics(registry, host, port, stack)
        loop.run(run.scan_input())

        send: Send = _no_engine
        if isinstance(options.target, str):
            remote = RemoteClient(options.target, options.retry_timeout, log)
            stack.callback(lambda: loop.run(remote.close()))
            card = loop.run(remote.first_model())
            name = card.name
            model = card.root
            send = remote.send
        else:
            name = served_names(options.target)[0]
            model = _model_identity(options.target)
        metrics = RunMetrics(registry, name)
        if not options.overwrite:
            loop.run(run.resume(model, options.retry_failed))
        if run.progress.done:
            log(f"Resuming: {options.output_file} already has {plural(run.progress.done, 'row')}.")
        metrics.track(run.progress)

        concurrency = _REMOTE_CONCURRENCY
        if isinstance(options.target, AsyncEngineArgs) and run.progress.pending:
            front_end = embedded.start(options.target)
            stack.callback(front_end.shutdown)
            registry.register(front_end.metrics.registry)
            send = LocalClient(front_end).send
            concurrency = default_concurrency(front_end)
        loop.run(_execute(run, send, model, options.max_concurrency or concurrency, metrics))
        return run.progress.failed


async def _execute(
    run: BatchRun, send: Send, model: str, concurrency: int, metrics: RunMetrics
) -> None:
    report = Report(run.progress)
    path = run.output.path
    updating = asyncio.create_task(report.keep_updated())
    advice = f"Finished rows are kept in {path}. To resume, run this again without --overwrite."
    try:
        await run.execute(send, model, concurrency, metrics)
        await run.sort()
        advice = f"The results are in {path}."
        if run.progress.failed:
            advice += ' Failed rows have an "error", and --retry-failed runs them again.'
    except OSError as error:
        raise BatchError(f"cannot write the output {path}: {error.strerror}") from None
    finally:
        updating.cancel()
        log(f"{report.close()}\n{advice}")


async def _no_engine(url: str, body: dict[str, Any]) -> ApiResponse:
    raise AssertionError("a run with nothing left to do has made a request")


def _model_identity(args: AsyncEngineArgs) -> str:
    """Names the weights in row ids. Other engine settings may change when a run is resumed."""
    model = _source_identity(args.model, args.revision)
    if args.quantization:
        model += f" in {args.quantization}"
    for adapter in sorted(args.lora_modules, key=lambda adapter: adapter.name):
        model += f" with {adapter.name}={_source_identity(adapter.path, adapter.revision)}"
    return f"{model} with dummy weights" if args.load_format == "dummy" else model


def _source_identity(source: str, revision: str | None) -> str:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    return source if revision in (None, "main") else f"{source}@{revision}"


def _serve_metrics(
    registry: CollectorRegistry, host: str, port: int, stack: contextlib.ExitStack
) -> None:
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        message = f"cannot serve metrics on {host}:{port}: {error.strerror}; change --port"
        raise BatchError(message) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
