"""Reads the tiling that a call of `forward` asks for. A folder for the `kernels` library has a copy of this module."""

import operator

# Callers of the hub's kernels often spell out those kernels' defaults. A warp then holds 32 rows of O, which for wider
# heads would not fit its registers, so there these values leave the choice to the runtime.
USUAL_TILING = 128, 64, 128
USUAL_TILING_MOST_CHANNELS = 128


def _count(name: str, value: int, step: int) -> int:
    if not hasattr(value, "__index__") or not 0 < operator.index(value) <= 65536 or value % step:
        raise ValueError(f"flashkiln: {name} is {value!r}; it must be None, or a positive multiple of {step}")
    return operator.index(value)


def tiling_tags(
    m_block_size: int | None, n_block_size: int | None, num_threads: int | None, channels: int
) -> str | None:
    """Return the tags that force the tiling, such as "q128-kv64-w4", or None if the runtime is to choose."""
    tags = []
    if m_block_size is not None:
        tags.append(f"q{_count('m_block_size', m_block_size, 8)}")
    if n_block_size is not None:
        tags.append(f"kv{_count('n_block_size', n_block_size, 16)}")
    if num_threads is not None:
        tags.append(f"w{_count('num_threads', num_threads, 32) // 32}")
    if (m_block_size, n_block_size, num_threads) == USUAL_TILING and channels > USUAL_TILING_MOST_CHANNELS:
        return None
    return "-".join(tags) or None
