"""Tests deal in single sequences, and engines are sent whole requests."""

from tailrace_workers.protocol.messages import AddChoices, Choice, EngineCommands


def adding(*add_requests, aborts=()):
    """Commands in which each `AddRequest` is a request of one choice."""
    requests = [
        AddChoices(
            {one.sequence_id: Choice(one.sampling.choice, one.output_token_ids)},
            one.prompt_token_ids,
            one.sampling,
            one.priority,
            one.cache_salt,
            one.adapter,
        )
        for one in add_requests
    ]
    return EngineCommands(requests, list(aborts))


def added_by(commands):
    """An `AddRequest` for each choice."""
    return [one for request in commands.add_requests for one in request.split()]
