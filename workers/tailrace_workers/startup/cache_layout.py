"""What a rank's cache holds for each of its layers."""

from tailrace_kernels.cache import AttentionShape, CacheShape, DeltaNetShape, Rope
from tailrace_workers.distributed.sharding import Shard
from tailrace_workers.models.rope import rope_tables
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.model_shape import AttentionSpec, DeltaNetSpec, LayerSpec, RopeSpec
from tailrace_workers.scheduling.plan import PoolConfig


def pools(config: EngineConfig) -> tuple[PoolConfig, ...]:
    """Those of the whole model, with one block each, so that all stages number them alike."""
    kinds = {_pool_of(config, spec) for spec in config.shape.layers}
    attention = [pool for pool in kinds if not pool.holds_states]
    attention.sort(key=lambda pool: pool.window or config.max_model_len, reverse=True)
    # Without any attention, a first pool that takes no memory still tells where prompts part.
    return (*(attention or [PoolConfig(1)]), *(pool for pool in kinds if pool.holds_states))


def cache_shape(config: EngineConfig, shard: Shard, max_length: int) -> CacheShape:
    specs = config.shape.layers
    pool_kinds, rope_specs = pools(config), _rope_specs(config, shard)
    layers = tuple(
        _layer_shape(config, shard, specs[index], pool_kinds, rope_specs) for index in shard.layers
    )
    return CacheShape(layers, config.block_size, max_length)


def ropes(config: EngineConfig, shard: Shard, max_length: int) -> list[Rope]:
    """Those that the layers of `cache_shape` name."""
    return [rope_tables(spec, max_length) for spec in _rope_specs(config, shard)]


def _pool_of(config: EngineConfig, spec: LayerSpec) -> PoolConfig:
    if isinstance(spec, DeltaNetSpec):
        return PoolConfig(1, holds_states=True)
    return PoolConfig(1, spec.window if (spec.window or 0) < config.max_model_len else None)


def _layer_shape(
    config: EngineConfig,
    shard: Shard,
    spec: LayerSpec,
    pool_kinds: tuple[PoolConfig, ...],
    rope_specs: list[RopeSpec],
) -> AttentionShape | DeltaNetShape:
    pool = pool_kinds.index(_pool_of(config, spec))
    if isinstance(spec, DeltaNetSpec):
        value_heads, key_heads = shard.heads(spec.value_heads, spec.key_heads)
        return DeltaNetShape(
            key_heads=len(key_heads),
            value_heads=len(value_heads),
            key_size=spec.key_size,
            value_size=spec.value_size,
            conv_width=spec.conv_width,
            pool=pool,
        )
    query_heads, kv_heads = shard.heads(spec.query_heads, spec.kv_heads)
    return AttentionShape(
        query_heads=len(query_heads),
        kv_heads=len(kv_heads),
        head_size=spec.head_size,
        window=spec.window and min(spec.window, config.max_model_len),
        scale=spec.scale,
        rope=rope_specs.index(spec.rope),
        pool=pool,
        kv_source=None if spec.kv_source is None else shard.layers.index(spec.kv_source),
    )


def _rope_specs(config: EngineConfig, shard: Shard) -> list[RopeSpec]:
    specs = config.shape.layers[shard.layers.start : shard.layers.stop]
    return list(dict.fromkeys(spec.rope for spec in specs if isinstance(spec, AttentionSpec)))
