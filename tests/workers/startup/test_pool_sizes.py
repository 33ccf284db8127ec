import logging
import random
from types import SimpleNamespace

import pytest

from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig
from tailrace_workers.startup.pool_sizes import PoolSizes, log_capacity

MIB, GIB = 2**20, 2**30
FULL, STATES = PoolConfig(1), PoolConfig(1, holds_states=True)
HYBRID = {FULL: MIB, STATES: 147 * MIB}


def sizes_of(block_bytes, max_model_len, override=None):
    config = SimpleNamespace(
        max_model_len=max_model_len, block_size=16, num_gpu_blocks_override=override
    )
    scheduling = SchedulerConfig(256, 2048, tuple(block_bytes), 16, True, 1)
    return PoolSizes(config, scheduling, list(block_bytes.values()))


def divide(block_bytes, budget, max_model_len, override=None):
    return sizes_of(block_bytes, max_model_len, override).divide(budget, lambda _, own: own)


def taken(scheduling, block_bytes):
    pairs = zip(scheduling.pools, block_bytes.values(), strict=True)
    return sum(pool.size * each for pool, each in pairs)


@pytest.mark.parametrize("seed", range(40))
def test_the_pools_fill_the_budget_and_hold_the_longest_request_if_any_division_would(seed):
    rng = random.Random(seed)
    later = rng.sample([PoolConfig(1, 1024), PoolConfig(1, 128), STATES], rng.randint(0, 2))
    block_bytes = {pool: rng.randint(1, 100 if pool == STATES else 5) * MIB for pool in later}
    block_bytes = {FULL: MIB} | block_bytes
    budget, max_model_len = rng.randint(2, 30) * GIB, rng.choice([2048, 2**15, 2**17, 2**18])
    scheduling = divide(block_bytes, budget, max_model_len)
    assert budget - 300 * MIB <= taken(scheduling, block_bytes) <= budget
    longest = scheduling.longest_sequence(max_model_len)
    assert longest == min(max_model_len, scheduling.cache_tokens)
    # Later pools need room for two steps of a prefill, or for a few states.
    reserve = sum(block_bytes[pool] * (5 if pool == STATES else 322) for pool in later)
    assert longest == max_model_len or max_model_len // 16 * MIB + reserve > budget


def test_later_pools_serve_twice_the_requests_of_4096_tokens_that_the_first_holds():
    full, states = divide(HYBRID, 18 * GIB, 32_768).pools
    assert (full.size, states.size) == (32 * 4096 // 16, 2 * 32 + 4)


@pytest.mark.parametrize(("requests", "spare"), [(2, 2 * 2048 // 16), (10, 10 * 65)])
def test_the_steps_in_flight_use_a_windows_spare_blocks(requests, spare):
    block_bytes = {FULL: MIB, PoolConfig(1, 1024): 5 * MIB}
    _, window = divide(block_bytes, 0, 32_768, override=int(requests * 256)).pools
    assert window.size == (1 + requests) * 65 + spare


def test_the_override_sizes_the_first_pool_and_the_others_follow():
    sizes = sizes_of(HYBRID, 32_768, override=2560)
    assert [pool.size for pool in sizes.divide(0, None).pools] == [2560, 24]
    assert sizes.least_bytes == (2560 + 25 * 147) * MIB


@pytest.mark.parametrize("max_model_len", [4096, 2**17])
def test_stages_with_other_layers_agree_on_sizes_that_fit_both(max_model_len):
    stages = [{FULL: MIB, STATES: 0}, {FULL: 0, STATES: 600 * MIB}]
    offers = {}

    def min_over_ranks(key, own):
        offers[key] = min(offers.get(key, own), own)
        return offers[key]

    # A second pass stands for waiting until the other has made its offer.
    for _ in range(2):
        results = [sizes_of(s, max_model_len).divide(9 * GIB, min_over_ranks) for s in stages]
    assert results[0] == results[1]
    assert results[0].longest_sequence(max_model_len) == max_model_len
    assert all(taken(results[0], stage) <= 9 * GIB for stage in stages)


@pytest.mark.parametrize(
    ("block_bytes", "budget", "max_model_len", "lines"),
    [
        (HYBRID, 18, 2**15, ["concurrency of 4.0", "68 states, for up to 68 running"]),
        (HYBRID, 18, 2**18, ["concurrency of 1.0", "12 states", "lower max_model_len"]),
        (HYBRID, 9, 2**18, ["concurrency of 0.2", "states", "limited to 62784 tokens"]),
        (
            {PoolConfig(1, 4096): 2 * MIB},
            2,
            2**15,
            ["16384 tokens, for a concurrency of 4.0", "a decode takes up to 4112"],
        ),
    ],
)
def test_the_log_gives_each_pools_capacity(block_bytes, budget, max_model_len, lines, caplog):
    with caplog.at_level(logging.INFO, "tailrace_workers"):
        log_capacity(divide(block_bytes, budget * GIB, max_model_len), max_model_len)
    for words, message in zip(lines, caplog.messages, strict=True):
        assert words in message
