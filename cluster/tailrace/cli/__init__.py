"""The `tailrace` command."""

import argparse
import re
import sys
from importlib.metadata import version

from tailrace.cli.commands import bench, chat, run_batch, serve, status
from tailrace.cli.flags import with_dashes
from tailrace.cli.serve_words import plain_words

_COMMANDS = {"bench": bench, "chat": chat, "run-batch": run_batch, "serve": serve, "status": status}
_SECRET_FLAG = re.compile(r"--([\w-]*-)?(keys?|token|password|secret)(=|$)")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tailrace", description="An LLM serving cluster.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"tailrace {version('tailrace')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main() -> None:
    parser = build_parser()
    words = [with_dashes(word) for word in sys.argv[1:]]
    if words and _SECRET_FLAG.match(words[0]):  # Its value would be quoted as a wrong command.
        parser.error("the command must come before its flags")
    if words[:1] == ["serve"]:
        try:
            words[1:] = plain_words(words[1:])
        except ValueError as error:
            parser.error(str(error))
    options, unknown = parser.parse_known_args(words)
    if unknown:
        # Values are left out where one may be a secret.
        if any(_SECRET_FLAG.match(word) for word in words):
            unknown = [word.partition("=")[0] if word[:2] == "--" else "..." for word in unknown]
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.run(options)
