"""Reads a chat's messages from standard input, and prints its replies."""

import contextlib
import re
import select
import sys
import termios
import tty

from tailrace.cli.chat.models import Messages, StreamReply

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = """\
/clear   Forget the conversation
/help    Show this
/exit    Leave, as Ctrl-D does
Ctrl-C stops a reply. Lines that are pasted together are one message."""
_PASTE_SECONDS = 0.05


def chat_loop(stream_reply: StreamReply, system: Messages) -> None:
    """Answers each message. At a terminal, a failed request does not end the chat."""
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` line editing and a history.
        print("Ctrl-C stops a reply, and /help lists the commands.", file=sys.stderr)
    history = system
    while True:
        try:
            line = (_read_typed() if is_terminal else input("")).removeprefix("\ufeff").strip()
        except EOFError:
            print(end="\n" if is_terminal else "")
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            print(_HELP, file=sys.stderr)
        elif line == "/clear":
            history = system
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = print_reply(stream_reply, messages)
            except ValueError as error:
                if not is_terminal:
                    raise
                print(f"tailrace: error: {error}", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def _read_typed() -> str:
    """Input that is already waiting after a line was pasted with it. Enter ends its last line."""
    lines = [input("> ")]
    while _has_waiting_input():
        lines.append(input())
    return "\n".join(lines)


def _has_waiting_input() -> bool:
    settings = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)  # Or a line without its end would not count.
    try:
        return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)


def print_reply(stream_reply: StreamReply, messages: Messages) -> str:
    """Prints a reply until its end or Ctrl-C, and returns it. Reasoning goes to standard error."""
    reply = ""
    has_reasoned = False

    def print_delta(*, reasoning: str, content: str) -> None:
        nonlocal reply, has_reasoned
        if reasoning:
            has_reasoned = True
            text = _sanitize(reasoning)
            dimmed = f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
            print(dimmed, end="", file=sys.stderr, flush=True)
        if content and has_reasoned and not reply:
            print("\n", file=sys.stderr)
        reply += content
        print(_sanitize(content), end="", flush=True)

    with contextlib.suppress(KeyboardInterrupt):
        stream_reply(messages, print_delta)
    print(flush=True)
    return reply


def _sanitize(text: str) -> str:
    """Removes control characters, with which a model's text could steer the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
