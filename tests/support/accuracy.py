"""How far an engine's logprobs are from those of transformers."""

import copy

import torch

from support.checkpoints import oracle_logits
from support.engines import run_one, run_requests
from tailrace_workers.protocol.messages import AddRequest, Sampling


def worst_error(engine, oracle, prompt, outputs=12):
    """Over the prompt and the decoded tokens."""
    outcome = run_one(engine, prompt, Sampling(outputs, logprobs=5, prompt_logprobs=5))
    tokens = prompt + outcome.token_ids
    expected = oracle_logits(oracle, tokens[:-1]).log_softmax(-1)
    return logprob_error(expected, tokens, outcome.prompt_logprobs + outcome.logprobs)


def logprob_error(expected, tokens, logprobs):
    """Over each position's own token and its likeliest ones."""
    ids = [[token, *entry.top_ids] for token, entry in zip(tokens[1:], logprobs, strict=True)]
    ours = torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in logprobs])
    best_error = (ours[:, 1] - expected.max(-1).values).abs().max()
    return max(best_error, (ours - expected.gather(1, torch.tensor(ids))).abs().max())


def check_no_worse_than_bfloat16(engine, oracle, text, adapter=None):
    """Than transformers in that type, at the mean and at most, on the text's own tokens."""
    own = torch.tensor(text[1:])[:, None]
    peer = copy.deepcopy(oracle)
    for parameter in peer.parameters():  # Not the buffers, which hold RoPE's frequencies.
        parameter.data = parameter.data.bfloat16()
    exact, rounded = (
        oracle_logits(model, text[:-1]).float().log_softmax(-1).gather(1, own)[:, 0]
        for model in (oracle, peer)
    )
    request = AddRequest(0, text, [], Sampling(0, prompt_logprobs=0), adapter=adapter)
    logprobs = run_requests(engine, [request])[0][0].prompt_logprobs
    ours, theirs = torch.tensor([each.logprob for each in logprobs]) - exact, rounded - exact
    print(f"Errors: {ours.abs().mean():.4f} and {ours.abs().max():.3f}")
    print(f"transformers': {theirs.abs().mean():.4f} and {theirs.abs().max():.3f}")
    assert ours.abs().mean() <= theirs.abs().mean()
    assert ours.abs().max() <= theirs.abs().max()
