"""A streamed completion that a thread reads, so that a test can act while it runs."""

import contextlib
import json
import threading

import httpx

from support.servers import wait_until

ENDLESS = {"prompt": "a cat", "max_tokens": 8000, "ignore_eos": True, "n": 100}
ENDLESS |= {"stream": True, "stream_n": 1000}
"""A request that outlasts any test."""


class Stream:
    def __init__(self, server, hang_up_after=None, **body):
        self.events, self.status, self.is_done = [], None, False
        body |= {
            "stream": True,
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
        }
        self.was_cut = False
        self._reader = threading.Thread(target=self._run, args=(server, body, hang_up_after))
        self._reader.start()

    def _run(self, *arguments):
        try:
            self._read(*arguments)
        except httpx.TransportError:
            self.was_cut = True

    def _read(self, server, body, hang_up_after):
        url = f"{server.url}/v1/completions"
        # There is no TLS, and each stream would load the certificates anew.
        with httpx.stream(
            "POST", url, json=body, timeout=300, trust_env=False, verify=False
        ) as reply:
            self.status, lines = reply.status_code, reply.iter_lines()
            while len(self.events) != hang_up_after and (line := next(lines, None)) is not None:
                if line == "data: [DONE]":
                    self.is_done = True
                elif line.startswith("data: "):
                    self.events.append(json.loads(line.removeprefix("data: ")))

    def begun(self):
        wait_until(lambda: self.events or not self._reader.is_alive())
        return self

    def join(self):
        self._reader.join()
        return self

    def was_refused(self):
        """With a status, or with an error event before any token."""
        return self.join().status == 503 or "error" in self.events[0]

    def result(self):
        """Each choice's text, token ids and finish reasons, and the counts of tokens."""
        *chunks, last = self.join().events
        assert self.is_done and "usage" in last, last
        choices = {}
        for (choice,) in (chunk["choices"] for chunk in chunks):
            text, token_ids, reasons = choices.get(choice["index"], ("", [], []))
            token_ids += choice["token_ids"]
            reasons += filter(None, [choice["finish_reason"]])
            choices[choice["index"]] = text + choice["text"], token_ids, reasons
        return choices, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]


@contextlib.contextmanager
def traffic(server, clients, body, pause=0.01):
    """Gives the streams so far. Each client starts another as soon as its last has ended."""
    streams, stop = [], threading.Event()

    def keep_asking(index):
        stop.wait(0.1 * index)  # Or the clients would all be between requests at once.
        while not stop.wait(pause):
            streams.append(stream := Stream(server, **body))
            stream.join()

    threads = [threading.Thread(target=keep_asking, args=(index,)) for index in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield streams
    finally:
        stop.set()
        for thread in threads:
            thread.join()
