"""The bin edges of `edges.find_layout`, found in JAX for an array that is not on the host.

One column is in hand at a time, so temporaries follow the rows and not the whole table.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data import wide
from jaxboost.data.bins import Layout
from jaxboost.data.edges import sample_rows


@jax.jit(static_argnums=1)
def find_layout_on_device(X: Float[Array, "n f"], max_bin: int | None, absent: Any) -> Layout:
    """All columns are numeric, and `edges` has room for the most bins that they could need."""
    n_rows, n_features = X.shape
    room, rows = max_bin or n_rows + 1, sample_rows(n_rows, max_bin)
    has_missing, sample = jnp.isnan(X).any(axis=0), X if rows is None else X[rows]

    def sketch(j: Array) -> tuple[wide.Wide, Array]:
        values, counts = _count_runs(sample[:, j])
        if max_bin is None:
            return _ending_in_infinity(wide.widen(_resized(values, room)), (counts > 0).sum())
        n_bins = max_bin - has_missing[j]
        if rows is not None:  # a sample can miss rare values, so look for a short list of them
            runs = values, counts

            def every_value() -> tuple[Array, Array]:
                found = _count_runs(X[:, j], len(rows))
                return lax.cond(found[1][n_bins] == 0, lambda: found, lambda: runs)

            values, counts = lax.cond(counts[n_bins] == 0, every_value, lambda: runs)
        bin_of = _quantile_bins(counts, n_bins)
        first = _positions((bin_of != jnp.roll(bin_of, 1)).at[0].set(False) & (counts > 0), room, 0)
        return _ending_in_infinity(_midpoint(values[first - 1], values[first]), (first > 0).sum())

    edges, n_values = lax.map(sketch, jnp.arange(n_features))
    n_values = jnp.maximum(n_values, 1) if max_bin is None else n_values + 1
    n_bins = n_values + has_missing
    start = jnp.cumsum(jnp.pad(n_bins, (1, 0)), dtype=jnp.int32)
    place = jnp.arange(room)
    place = jnp.where(place < n_values[:, None], start[:-1, None] + place, n_features * room)
    packed = jnp.broadcast_to(_infinity(), (n_features * room, 2))
    packed = wide.Wide(packed.at[place].set(edges.words, mode="drop"))
    below = wide.less(wide.to_key(edges), wide.to_key(wide.widen(absent))).sum(axis=1)
    absent_bin = jnp.minimum(below, n_bins - 1).astype(jnp.int32)
    return Layout(start, n_values, jnp.zeros(n_features, bool), absent_bin, packed)


@jax.jit(static_argnums=1)
def distinct_on_device(X: Float[Array, "n f"], limit: int) -> Float[Array, "f limit"]:
    """Each column's least distinct values, padded with NaN."""
    return lax.map(lambda j: _count_runs(X[:, j], limit)[0], jnp.arange(X.shape[1]))


def _count_runs(
    column: Float[Array, " n"], size: int | None = None
) -> tuple[Float[Array, " size"], Int[Array, " size"]]:
    """The distinct values in order and their counts, padded with NaN and zero."""
    integer = np.iinfo(f"int{8 * column.dtype.itemsize}")

    def flip(bits: Array) -> Array:  # integers that sort as the floats do sort much faster
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    bits = lax.bitcast_convert_type(jnp.where(column == 0, 0, column), integer.dtype)
    keys = lax.sort(jnp.where(jnp.isnan(column), integer.max, flip(bits)), is_stable=False)
    present = keys != integer.max
    opens = (keys != jnp.roll(keys, 1)).at[0].set(True) & present
    first = _positions(opens, (size or len(column)) + 1, present.sum(dtype=jnp.int32))
    counts, values = jnp.diff(first), lax.bitcast_convert_type(flip(keys[first[:-1]]), column.dtype)
    return jnp.where(counts > 0, values, jnp.nan), counts


def _positions(flags: Bool[Array, " n"], size: int, fill: Any) -> Int[Array, " size"]:
    """As `jnp.flatnonzero`, but no two writes contend for one place."""
    rank = jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, size)
    every = jnp.arange(len(flags), dtype=jnp.int32)
    return jnp.full(size, fill, jnp.int32).at[rank].set(every, mode="drop")


def _quantile_bins(counts: Int[Array, " m"], n_bins: Int[Array, ""]) -> Int[Array, " m"]:
    """Each value's bin: the closed form of the loop in `edges._quantile_edges`."""
    crowded = (counts > 0).sum() > n_bins

    def share_out(least_heavy: Array) -> tuple[Array, Array]:
        light = jnp.where(counts < least_heavy, counts, 0).sum(dtype=jnp.int32)
        return light, (n_bins - (counts >= least_heavy).sum()).astype(jnp.int32)

    def lower(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        light, light_bins = share_out(loop[0])
        return -(-light // light_bins), loop[0]

    top = jnp.int32(2**31 - 1)
    least_heavy = lax.while_loop(lambda loop: crowded & (loop[0] < loop[1]), lower, (top - 1, top))
    (light, light_bins), heavy = share_out(least_heavy[0]), counts >= least_heavy[0]

    def twice_centre(sizes: Array) -> Array:
        return 2 * jnp.cumsum(sizes, dtype=jnp.int32) - sizes

    def position(dtype: Any) -> Array:
        halves, rows = twice_centre(heavy), twice_centre(counts * ~heavy)
        return halves.astype(dtype) * light.astype(dtype) + rows * light_bins.astype(dtype) - 1

    # The position can overflow, but its small distance from a float estimate is still exact.
    unit = 2 * jnp.maximum(light, 1)
    estimate = (position(jnp.float32) / unit).astype(jnp.int32)
    exact = estimate + (position(jnp.int32) - estimate * unit) // unit
    return jnp.where(crowded, exact, jnp.arange(len(counts), dtype=jnp.int32))


def _midpoint(lower: Float[Array, " m"], upper: Float[Array, " m"]) -> wide.Wide:
    """The float64 midpoint, or `lower` if that is not between the two."""
    a, b = lower / 2, upper / 2
    rounded = a + b
    key = wide.to_key(wide.widen(rounded))
    if rounded.dtype == np.float32:  # add what rounding lost, in float64 steps
        a, b = jnp.where(abs(a) >= abs(b), jnp.stack([a, b]), jnp.stack([b, a]))
        lost = b - (rounded - a)
        inward = jnp.sign(lost) == -jnp.sign(rounded)
        exponent = jnp.frexp(jnp.where(inward, jnp.nextafter(rounded, 0), rounded))[1]
        steps = jnp.round(jnp.ldexp(lost, 53 - exponent)).astype(jnp.int32)
        low = key.low + lax.bitcast_convert_type(steps, jnp.uint32)
        key = wide.Key(key.high + (low < key.low) - (steps < 0), low)
    least, bound = wide.to_key(wide.widen(lower)), wide.to_key(wide.widen(upper))
    between = jnp.isfinite(rounded) & ~wide.less(key, least) & wide.less(key, bound)
    chosen = (jnp.where(between, x, y) for x, y in zip(key, least, strict=True))
    return wide.from_key(wide.Key(*chosen))


def _resized(values: Array, size: int) -> Array:
    return jnp.pad(values, (0, size - len(values)))


def _infinity() -> Any:
    return wide.Wide.of(np.array([np.inf])).words


def _ending_in_infinity(edges: wide.Wide, count: Array) -> tuple[wide.Wide, Array]:
    used = jnp.arange(len(edges.words)) < count
    return wide.Wide(jnp.where(used[:, None], edges.words, _infinity())), count.astype(jnp.int32)
