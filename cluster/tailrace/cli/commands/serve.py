"""Serve models over OpenAI's API."""

import argparse
import logging
import os
import sys
from functools import partial

from tailrace.cli import flags
from tailrace.config import api_key
from tailrace.config.model_list import ModelArgs, read_models
from tailrace.config.server_args import ServerArgs
from tailrace.errors import StartupError
from tailrace.serve.local_cluster import serve_until_interrupted
from tailrace.serve.supervisor import supervise
from tailrace.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help=ServerArgs.model_fields["model"].description,
    )
    parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s.")
    parser.add_argument("--port", type=flags.port, default=8000, help="Default: %(default)s.")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"A key that clients may send. {api_key.VARIABLE} keeps it out of process lists.",
    )
    parser.add_argument("--config", metavar="FILE", help="YAML with the values of flags.")
    parser.add_argument("--hf-token", metavar="TOKEN", help="For the Hub, in place of HF_TOKEN.")
    flags.add_flags(parser, ServerArgs)


def run(options: argparse.Namespace) -> None:
    configure_logging("json" if getattr(options, "log_format", "") == "json" else "text")
    try:
        keys = flags.given_flags(options, ServerArgs)
        if keys.get("models") and not keys["model"]:
            del keys["model"]
        models = read_models(keys)
        if options.api_key:
            os.environ[api_key.VARIABLE] = _one_a_line(options.api_key)
        if options.hf_token:
            os.environ["HF_TOKEN"] = options.hf_token
    except ValueError as error:
        sys.exit(f"tailrace: error: {error}")
    sys.exit(supervise(partial(_serve, models, options.host, options.port)))


def _one_a_line(keys: list[str]) -> str:
    if not all(key.strip() for key in keys):
        raise ValueError("--api-key must not be blank")
    return "\n".join(keys)


def _serve(models: list[ModelArgs], host: str, port: int) -> None:
    args = models[0].args
    configure_logging(args.log_format, args.log_level)
    try:
        serve_until_interrupted(models, host, port)
    except StartupError as error:
        if args.log_format == "text":
            sys.exit(f"tailrace: error: {error}")
        logger.error("tailrace: error: %s", error)
        sys.exit(1)
