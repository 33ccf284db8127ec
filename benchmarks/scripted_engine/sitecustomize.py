"""With this folder on PYTHONPATH, every engine is a script: no model, and 10,000 tokens/s.

It takes the place of the module that starts a leader's engine, so all else runs as it is.
"""

import os
import sys
import time
from types import SimpleNamespace

SECONDS_A_TOKEN = 1 / float(os.environ.get("SCRIPTED_TOKENS_PER_SECOND", 10_000))
TOKENS = (2644, 284, 260, 2767, 30)


class ScriptedEngine:
    cache_tokens = max_length = 2**30
    backend = arithmetic = "scripted"
    device = "cpu"

    def __init__(self, config, *_, **__):
        # Not at the top: every Python process on this path runs this file.
        from tailrace_workers.protocol import messages

        self.max_num_seqs = config.max_num_seqs or 256
        self._messages = messages
        self._remaining, self._admitted, self._due = {}, [], 0.0

    @property
    def has_work(self):
        return bool(self._remaining)

    @property
    def stats(self):
        return self._messages.SchedulerStats(running=len(self._remaining))

    def progress(self):
        return time.monotonic_ns()

    def accept(self, commands):
        for request in commands.add_requests:
            self._admitted += request.choices
            self._remaining |= dict.fromkeys(request.choices, request.sampling.max_tokens)
        for sequence_id in commands.aborts:
            self._remaining.pop(sequence_id, None)

    def step(self):
        time.sleep(max(self._due - time.monotonic(), 0))
        ended = [
            self._messages.SequenceOutput(id_, [TOKENS[1]], finish_reason="length")
            for id_, left in self._remaining.items()
            if left == 1
        ]
        self._remaining = {id_: left - 1 for id_, left in self._remaining.items() if left > 1}
        self._due = max(self._due, time.monotonic() - 0.01) + SECONDS_A_TOKEN * len(self._remaining)
        admitted, self._admitted = tuple(self._admitted), []
        tokens = [TOKENS[left % len(TOKENS)] for left in self._remaining.values()]
        plain = self._messages.PlainOutputs(list(self._remaining), tokens)
        return self._messages.StepOutputs(
            ended, self.stats, admitted=admitted, computed_tokens=len(tokens), plain_outputs=plain
        )


sys.modules["tailrace_workers.engine.leader"] = SimpleNamespace(start_engine=ScriptedEngine)
