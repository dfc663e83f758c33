"""The linear booster. A round is a quasi-Newton step on all coefficients, with a line search.

The direction is L-BFGS's, so correlated features cost few more rounds, and a round costs two
products with X. For the L1 penalty a coefficient keeps its sign within a round, and stops at zero.
Coefficients here are those of the standardised features, with the bias last.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from jaxboost.config import Params
from jaxboost.model.spec import Linear, fill_missing
from jaxboost.objective.line_search import Stop, find_crossing, slopes_along
from jaxboost.objective.safeguards import Derivatives
from jaxboost.runtime import arrays
from jaxboost.runtime.arrays import AnyArray, as_real, clip, is_traced, pad_rows, ratio, real_dtype

_MEMORY = 8
_SLOPE_LEFT = 0.1  # the line search ends at this share of the first slope
_HALVINGS = 12
_SOLVER_STEPS = 50
_ROUNDING = 8  # in units of the last place: a slope or a rise below this is noise
# Only a nearly full column of a sparse matrix can have a mean that dwarfs its spread.
_FULL = 0.9
_BLOCK_CELLS = 1 << 16


class Standardisation(NamedTuple):
    """How the training features were standardised."""

    centre: Float[AnyArray, " f"]
    scale: Float[AnyArray, " f"]
    varies: Bool[AnyArray, " f"]  # a constant column has no coefficient to learn, and a scale of 1
    full: Int[AnyArray, " d"] | None  # the columns that are held dense, or None if X is dense


class DesignMatrix(NamedTuple):
    """Standardised features, then a one. Sparse columns are centred only inside the products."""

    columns: Standardisation
    dense: Float[Array, "n d"]  # the full columns, standardised
    full: Int[AnyArray, " d"] | None
    row: Int[AnyArray, " entries"]  # of the other columns' entries, which are none if X is dense
    column: Int[AnyArray, " entries"]
    values: Float[AnyArray, " entries"]  # scaled
    shift: Float[AnyArray, " f"]  # what centring takes from each of those columns

    def times(self, coef: Float[Array, "k f+1"]) -> Float[Array, "k n"]:
        slopes, bias = coef[:, :-1], coef[:, -1:]
        if self.full is None:
            return _dot(slopes, self.dense.T) + bias
        stored = _sparse_dot(slopes, self.column, self.values, self.row, len(self.dense))
        bias -= _dot(slopes, self.shift[:, None])
        return stored + _dot(slopes[:, self.full], self.dense.T) + bias

    def transpose_times(self, g: Float[Array, "k n"]) -> Float[Array, "k f+1"]:
        sums, total = _dot(g, self.dense), g.sum(axis=1, keepdims=True)
        if self.full is not None:
            stored = _sparse_dot(g, self.row, self.values, self.column, len(self.shift))
            sums = (stored - total * self.shift).at[:, self.full].set(sums)
        return jnp.concatenate([sums, total], axis=1)


def _dot(a: Any, b: Any) -> Array:
    return jnp.matmul(a, b, precision="highest")  # GPUs otherwise round to ten bits


def _sparse_dot(vectors: Array, source: Any, values: Any, target: Any, size: int) -> Array:
    """One output at a time, so that memory follows the entries."""

    def one(vector: Array) -> Array:
        read = vector.at[source].get(mode="promise_in_bounds", wrap_negative_indices=False)
        sums = jnp.zeros(size, vector.dtype).at[target]
        return sums.add(read * values, mode="promise_in_bounds", wrap_negative_indices=False)

    return lax.map(one, vectors)


class Descent(NamedTuple):
    """The coefficients, and what recent rounds showed of the curvature."""

    coef: Float[AnyArray, "k f+1"]
    gradient: Float[AnyArray, "k f+1"]  # of the loss and the L2 penalty, before the last step
    steps: Float[AnyArray, "memory k f+1"]  # the last ones, newest first
    changes: Float[AnyArray, "memory-1 k f+1"]  # what each but the newest did to the gradient


def start_descent(
    columns: Standardisation, earlier: Linear | None, intercept: Float[Array, " k"]
) -> tuple[Descent, Float[Array, " k"]]:
    """The first coefficients, and the intercept about the centre of these rows."""
    coef = as_real(np.zeros((len(intercept), len(columns.scale) + 1)))
    if earlier is not None:
        coef = pad_rows(as_real(earlier.coef * columns.scale).T, coef.shape[1], 0).T
        moved = (earlier.coef * (columns.centre - earlier.centre)).sum(axis=-1)
        intercept = as_real(intercept + moved)
    zeros = np.zeros((_MEMORY, *coef.shape), coef.dtype)
    return Descent(coef, zeros[0], zeros, zeros[1:]), intercept


def linear_step(
    design: DesignMatrix, derivatives: Derivatives, params: Params, last: Descent
) -> tuple[Descent, Float[Array, "k n"]]:
    """The state after one round, and what the round adds to the training scores."""
    coef, rate, (l1, l2) = last.coef, derivatives.rate, _penalties(design, derivatives, params)
    gradient = design.transpose_times(derivatives.g) + l2 * coef
    # The steepest slope of the whole objective, which the L1 penalty cancels inside its kink.
    slope = gradient + jnp.where(coef == 0, clip(-gradient, -l1, l1), l1 * jnp.sign(coef))
    free = jnp.append(design.columns.varies, True) & (rate[:, None] != 0)
    free &= (coef != 0) | (slope != 0) | (l1 == 0)
    changes = lax.stop_gradient(jnp.concatenate([(gradient - last.gradient)[None], last.changes]))
    curvature = jnp.abs(derivatives.h).sum(axis=1, keepdims=True) + l2

    direction = _direction(*lax.stop_gradient((slope, curvature, free, last.steps, changes)))
    direction = jnp.where((coef == 0) & (l1 > 0) & (direction * slope >= 0), 0, direction)
    line = coef, slope, direction
    whole, step, moves = _search(*lax.stop_gradient((design, derivatives, l1, l2, line)))
    steps = jnp.concatenate([step[None], last.steps[:-1] * (step != 0).any()])
    inputs = design, derivatives.h, l2, free, coef, slope, rate, whole
    step, moves = _as_newton_step(step, moves, (coef + step == 0) & (l1 > 0), inputs)
    return Descent(coef + step, lax.stop_gradient(gradient), steps, changes[:-1]), moves


def _penalties(
    design: DesignMatrix, derivatives: Derivatives, params: Params
) -> tuple[Array, Array]:
    """L1 and L2 by column. As in XGBoost, they are set against the mean loss. The bias has none."""
    total, scale = derivatives.objective.total_weight, design.columns.scale
    l2 = 0 if params.reg_lambda is None else params.reg_lambda
    per_unit = jnp.append(1 / scale, 0)
    return total * params.reg_alpha * per_unit, total * l2 * per_unit * per_unit


def _direction(
    slope: Array, curvature: Array, free: Bool[Array, "k f+1"], steps: AnyArray, changes: AnyArray
) -> Float[Array, "k f+1"]:
    """The two loops of L-BFGS over the free coefficients, in units that make `curvature` one."""
    unit = ratio(free.astype(slope.dtype), jnp.sqrt(curvature))
    steps, changes = steps * free * jnp.sqrt(curvature), changes * unit
    bends, sizes = (steps * changes).sum(axis=(1, 2)), (steps * steps).sum(axis=(1, 2))
    usable = bends > _ROUNDING * jnp.finfo(slope.dtype).eps * sizes
    pairs = steps, changes, ratio(1.0, bends * usable)

    def strip(vector: Array, pair: tuple) -> tuple[Array, Array]:
        step, change, inverse = pair
        along = inverse * (step * vector).sum()
        return vector - along * change, along

    def restore(vector: Array, pair: tuple) -> tuple[Array, None]:
        step, change, inverse, along = pair
        return vector + (along - inverse * (change * vector).sum()) * step, None

    vector, alongs = lax.scan(strip, -slope * unit, pairs)
    vector *= jnp.where(usable[0], ratio(bends[0], (changes[0] ** 2).sum()), 1)
    return unit * lax.scan(restore, vector, (*pairs, alongs), reverse=True)[0]


def _search(
    design: DesignMatrix, derivatives: Derivatives, l1: Array, l2: Array, line: tuple
) -> tuple[Float[Array, "k f+1"], Float[Array, "k f+1"], Float[Array, "k n"]]:
    """The best step along `direction`, the one to take, and what that adds to the scores."""
    (objective, scores), rate, (coef, slope, direction) = derivatives[:2], derivatives.rate, line
    along, noise = design.times(direction), _ROUNDING * jnp.finfo(coef.dtype).eps
    initial, was_finite = (slope * direction).sum(), (derivatives.g != 0).any(axis=0)
    row_slopes = derivatives.g * along

    def slope_at(distance: Array) -> Array:
        slopes = slopes_along(*objective.evaluate(scores + distance * along), along, was_finite)
        return initial + (slopes - row_slopes).sum() + distance * (l2 * direction**2).sum()

    flat = jnp.maximum(_SLOPE_LEFT * jnp.abs(initial), noise * jnp.abs(row_slopes).sum())
    stop = Stop(slope=flat, rtol=1e-2, max_trials=24)
    distance = find_crossing(slope_at, initial[None], jnp.ones(1, coef.dtype), stop).distance
    whole, share = distance * direction, distance * rate[:, None]

    def stop_at_zero(share: Array) -> Array:
        step = share * direction
        return jnp.where((l1 > 0) & (coef * (coef + step) < 0), -coef, step)

    def bent() -> tuple[Array, Array]:
        """Stopping at zero leaves the line that was searched, so the objective can rise."""
        before = objective.terms(scores)
        before = jnp.where(jnp.isfinite(before), before, jnp.nan)

        def attempt(loop: tuple) -> tuple:
            step = stop_at_zero(share * 0.5 ** loop[0].astype(coef.dtype))
            moves = design.times(step)
            after = objective.terms(scores + moves)
            rise = jnp.where(jnp.isnan(before), 0, after - before).sum()
            rise += (l1 * (abs(coef + step) - abs(coef)) + l2 * step * (coef + step / 2)).sum()
            return loop[0] + 1, rise <= noise * jnp.nansum(jnp.abs(before)), step, moves

        start = jnp.int32(0), jnp.bool_(False), direction, along
        unfinished = lambda loop: ~loop[1] & (loop[0] < _HALVINGS)
        _, fell, step, moves = lax.while_loop(unfinished, attempt, start)
        return step * fell, moves * fell

    crosses = (stop_at_zero(share) != share * direction).any()
    return whole, *lax.cond(crosses, bent, lambda: (share * direction, share * along))


@jax.custom_jvp
def _as_newton_step(step: Array, moves: Array, zeroed: Array, inputs: tuple) -> tuple[Array, Array]:
    """Pass a step through, but differentiate it as Newton's, as searches have no useful derivative.

    Round by round, the derivative of the coefficients then tends to that of the optimum.
    """
    return step, moves


@_as_newton_step.defjvp
def _newton_jvp(primals: tuple, tangents: tuple) -> Any:
    step, moves, zeroed, (design, h, l2, free, _, _, rate, whole) = primals
    design_dot, _, _, _, coef_dot, slope_dot, rate_dot, _ = tangents[3]
    free &= ~zeroed

    def hessian_times(vector: Array) -> Array:
        vector = free * vector
        return free * (design.transpose_times(h * design.times(vector)) + l2 * vector)

    unit = ratio(1.0, jnp.abs(h).sum(axis=1, keepdims=True) + l2)
    newton = -cg(hessian_times, free * slope_dot, M=lambda v: unit * v, maxiter=_SOLVER_STEPS)[0]
    step_dot = jnp.where(zeroed, -coef_dot, rate[:, None] * newton + rate_dot[:, None] * whole)
    moves_dot = design.times(step_dot)
    if design.full is None:  # only a dense X can be traced
        moves_dot += _dot(step[:, :-1], design_dot.dense.T)
    return (step, moves), (step_dot, moves_dot)


def measure_columns(features: Any, weight: Any) -> Standardisation:
    """Weighted means and deviations. They only condition the problem, and do not change it."""
    X = fill_missing(features)
    if not is_traced((X, weight)):
        weight = np.ones(X.shape[0]) if weight is None else weight.astype(np.float64)
    elif weight is None or not is_traced(X):
        weight = np.ones(X.shape[0])
    share = weight / weight.sum()
    if is_traced(X):
        X, share = lax.stop_gradient((X, share))
        centre = _dot(share, X)
        mean, square, full = _dot(share, X - centre), _dot(share, (X - centre) ** 2), None
    elif sparse.issparse(X):
        full = np.flatnonzero(np.bincount(X.indices, minlength=X.shape[1]) >= _FULL * len(share))
        mean, square = share @ X, share @ X.astype(np.float64).power(2)
        centre, square, mean = as_real(mean), square - mean**2, np.zeros_like(mean)
        mean[full], square[full] = _moments(X[:, full].toarray(), centre[full], share)
    else:
        centre, full = as_real(sum(share[rows] @ X[rows] for rows in _blocks(X))), None
        mean, square = _moments(X, centre, share)
    xp, rounding = (jnp, 1e-5) if is_traced(X) else (np, 1e-10)
    varies = square - mean**2 > rounding * square
    return Standardisation(centre, as_real(xp.sqrt(xp.where(varies, square, 1))), varies, full)


def _blocks(X: np.ndarray) -> list[slice]:
    """Runs of rows whose float64 copy stays in the cache."""
    step = 1 + _BLOCK_CELLS // (1 + X.shape[1])
    return [slice(start, min(start + step, len(X))) for start in range(0, len(X), step)]


def _moments(X: np.ndarray, centre: np.ndarray, share: np.ndarray) -> np.ndarray:
    moments = np.zeros((2, X.shape[1]))
    for rows in _blocks(X):
        block = np.subtract(X[rows], centre, dtype=np.float64)
        moments += share[rows] @ block, share[rows] @ np.square(block, out=block)
    return moments


def make_design_matrix(features: Any, columns: Standardisation, size: int) -> DesignMatrix:
    """Standardise the result of `read_features`, and pad it to `size` rows."""
    X, (centre, scale, _, full) = fill_missing(features), columns
    index, real = np.zeros(0, np.int32), np.zeros(0, real_dtype())
    if not sparse.issparse(X):
        dense = _standardise(X, centre, scale, size)
        return DesignMatrix(columns, dense, None, index, index, real, real)
    if is_traced(columns):
        return make_design_matrix(X.toarray(), columns, size)
    full, entries = index if full is None else full, X.tocoo()
    rest = np.ones(len(scale), bool)
    rest[full] = False
    kept = rest[entries.col]
    row, column = entries.row[kept].astype(np.int32), entries.col[kept].astype(np.int32)
    stored = row, column, as_real(entries.data[kept] / scale[column])
    return DesignMatrix(
        columns,
        _standardise(X[:, full].toarray(), centre[full], scale[full], size),
        full,
        *(pad_rows(a, arrays.padded_size(len(row)), 0) for a in stored),
        as_real(centre / scale * rest),
    )


def _standardise(X: Any, centre: Any, scale: Any, size: int) -> Float[Array, "n d"]:
    if is_traced((X, centre)):
        return pad_rows(as_real((X - centre) / scale), size, 0)
    result = arrays.aligned_zeros((size, X.shape[1]), real_dtype())
    for rows in _blocks(X):
        np.divide(X[rows] - centre, scale, out=result[rows])
    return jax.device_put(result, may_alias=True)
