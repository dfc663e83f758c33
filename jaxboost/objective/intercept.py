"""The scores that training starts from."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.config import Params
from jaxboost.data.dataset import Data
from jaxboost.losses import Likelihood, Loss
from jaxboost.objective import checks
from jaxboost.objective.centring import Shift
from jaxboost.objective.checks import evaluate_rows, moved_by
from jaxboost.objective.derivatives import FEW_OUTPUTS, differentiate
from jaxboost.objective.implicit import as_root, smooth_slopes
from jaxboost.objective.line_search import Stop, find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero, noise
from jaxboost.objective.survey import Point, is_rough, measure_reach
from jaxboost.objective.wells import deeper_well
from jaxboost.runtime.arrays import as_real, is_traced, numpy_for, ratio
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.threads import in_threads

_PERTURBATION = 1e-2
_LABELS = 256
_CODES = np.arange(_LABELS)
_RUN = 1 << 17  # rows

_MAX_SWEEPS = 25
_PARTINGS = 4
_ALWAYS_APART, _MOST_APART = 16, 64
_SMALLEST_STEP = 1e-20
# Of several outputs, each stops once this share of its slope is left. One that saturates while the
# others are still wrong can then come back.
_SLOPE_LEFT = 1e-4
# A bounded loss has its best constant at infinity, where no row has a gradient left to learn from.
# So a move is not made if it leaves less than this share of the signal. A convex loss loses none.
_SIGNAL_KEPT = 0.05
_HILL = 0.25  # a rise, as a share of the loss's size, that no rounding explains
# Losses that couple rows are often shift-invariant, and then their total slope is rounding.
_COUPLED_FLATNESS = 1e-3


def choose_perturbation(objective: Objective, margin: Float[Array, "k n"]) -> Float[Array, ""]:
    """Correlations and the like are 0/0 at a constant score, so their first round starts off it."""
    if not objective.coupled:
        return as_real(0)
    terms, g = evaluate_rows(objective, margin)
    return as_real(_PERTURBATION * ~(jnp.isfinite(terms).all() & jnp.isfinite(g).all()))


def choose_intercept(
    loss: Loss, params: Params, objective: Objective, margin: Array, data: Data, shift: Shift
) -> Float[Array, " k"]:
    """`data` is unshifted. A margin overrides the loss's `init`, which knows nothing of it."""
    k, name, base_score, seed = len(margin), "base_score", params.base_score, params.random_state
    if base_score is None and loss.init is not None and data.base_margin is None:
        base_score, name = _call_init(loss.init, data.y), "The loss's init"
    if base_score is not None:
        return as_real(_read_score(name, base_score, k) - shift.offset)
    guesses = _guesses(shift.apply(data).y)
    if data.base_margin is None and not shift.y.any():
        objective, margin = _by_label(objective, data, k) or (objective, margin)
    mixed = isinstance(loss, Likelihood)
    found = _search(*lax.stop_gradient((objective, margin, guesses)), seed, mixed)
    intercept = as_root(_total_slopes, _solve, found, (objective, margin))
    singular = choose_perturbation(objective, margin) > 0
    intercept = jnp.where(singular, 0, intercept) if objective.coupled else intercept
    checks.check_bounded(objective, margin, intercept)
    return intercept


def _by_label(objective: Objective, data: Data, k: int) -> tuple[Objective, Array] | None:
    """The same loss of a constant score, and a zero margin, on one weighted row for each label."""
    batch = objective.batches[0]
    y: Any = data.y
    if objective.coupled or list(batch.inputs) != ["y"] or np.ndim(y) != 1:
        return None
    if is_traced((objective, y)) or len(y) <= _LABELS or not np.isin(y[:_LABELS], _CODES).all():
        return None
    counts = in_threads(partial(_weigh_labels, y, data.weight), len(y), _RUN)
    if any(count is None for count in counts):
        return None
    weight = np.sum(counts, axis=0)
    labels = np.where(weight > 0, _CODES, np.argmax(weight)).astype(batch.inputs["y"].dtype)
    batches = (batch._replace(inputs={"y": labels}),)
    few = replace(objective, batches=batches, weight=as_real(weight), sample=None, identity=None)
    return jax.device_put((few, as_real(np.zeros((k, _LABELS)))))


def _weigh_labels(y: np.ndarray, weight: Any, begin: int, end: int) -> np.ndarray | None:
    """Each label's weight in a run of rows, or None if a target there is no label."""
    with np.errstate(invalid="ignore"):
        codes = y[begin:end].astype(np.uint8)
    if (codes != y[begin:end]).any():
        return None
    return np.bincount(codes, None if weight is None else weight[begin:end], _LABELS)


def _call_init(init: Any, y: Any) -> Any:
    try:
        return init(y) if callable(init) else init
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The loss's init calls NumPy or float() on y, which is traced. Use jax.numpy: "
            "jnp.median for np.median, and so on."
        ) from error


def _read_score(name: str, score: Any, k: int) -> Any:
    traced = is_traced(score)
    values = jnp.asarray(score) if traced else np.asarray(score)
    usable = traced or (values.dtype.kind in "iuf" and np.isfinite(values).all())
    if not usable or values.shape not in ((), (k,)):
        each = f", or one for each of the {k} outputs" if k > 1 else ""
        raise ValueError(f"{name} must be a finite raw score{each}, not {score!r}.")
    return values


def _guesses(y: Any) -> Float[Array, " guesses"]:
    """Zero; a typical target, for losses that flatten far from it; points in common domains."""
    if y is None:
        return as_real([0, 0, 1, 0.5])
    xp = jnp if isinstance(y, jax.Array) else np
    sample = as_real(y[:: max(1, len(y) // 4096)]).ravel()
    return as_real([0, xp.sort(xp.nan_to_num(sample))[len(sample) // 2], 1, 0.5])


def _total_slopes(constant: Float[Array, " k"], arguments: tuple[Objective, Array]) -> Array:
    """What the search brings to zero, in a form that has derivatives."""
    objective, margin = arguments
    scores = margin + constant[:, None]
    fixed, at = lax.stop_gradient((objective, scores))
    reach, rough = _measure(fixed, at)
    width = lax.stop_gradient(jnp.maximum(reach, 1e-3 * jnp.abs(constant)))
    sides = jnp.array([-1, 1], at.dtype)

    def total(k: Array) -> Array:
        unit = (jnp.arange(len(at)) == k).astype(at.dtype)[:, None]
        slopes = smooth_slopes(objective, scores, unit, width[k, None], rough[k])
        # An output that was held back from its best value does not follow that value.
        around = lax.map(
            lambda side: fixed.evaluate(at + side * width[k] * unit)[1][k].sum(), sides
        )
        return finite_or_zero(slopes).sum() * ~(around[0] * around[1] > 0)

    return lax.map(total, jnp.arange(len(at)))


def _measure(objective: Objective, scores: Array) -> tuple[Float[Array, " k"], Bool[Array, " k"]]:
    """The reach, and whether the loss is rough."""
    objective, scores = objective.sampled(scores)
    point = Point(objective, scores, *differentiate(objective, scores))
    reach = measure_reach(point, jnp.ones(len(scores), scores.dtype))
    return reach, is_rough(point, reach)


def _solve(product: Any, change: Float[Array, " k"], arguments: tuple[Objective, Array]) -> Array:
    """A direction in which the loss is flat, as softmax and Cox loss have, does not move."""
    hessian = finite_or_zero(jax.vmap(product)(jnp.eye(len(change), dtype=change.dtype)))
    scale = jnp.sqrt(ratio(1.0, jnp.diag(hessian)))
    if arguments[0].coupled:
        own = jnp.abs(differentiate(*arguments)[1]).sum(axis=1)
        scale *= jnp.diag(hessian) > 1e-3 * own
    inverse = jnp.linalg.pinv(scale[:, None] * hessian * scale, rtol=1e-5)
    return jnp.matmul(scale[:, None] * inverse * scale, change, precision="highest")


def _search(objective: Objective, margin: Array, guesses: Array, seed: Any, mixed: bool) -> Array:
    """Descend from the best guess. `mixed` outputs are known to be of different kinds."""
    start = _best_guess(objective, margin, guesses)
    if len(margin) == 1 and objective.coupled and _is_flat(objective, moved_by(margin, start)):
        return start  # which spares compiling the search
    blocks = _choose_blocks(objective, margin, start, mixed)
    constant = _descend_wells(objective, margin, start, blocks)
    if len(margin) == 1:
        return constant
    # Outputs with one gradient, such as a mixture's components, would otherwise never part.
    twinned = _twinned(objective, margin, constant)
    if not is_traced(twinned) and not np.asarray(twinned).any():
        return constant

    def best_parting() -> Array:  # an unlucky one loses a component for good
        starts = [_part(objective, margin, constant, twinned, seed ^ i) for i in range(_PARTINGS)]
        ends = [_descend(objective, margin, start, blocks) for start in starts]
        return _lowest(objective, margin, jnp.stack(ends))

    if is_traced(twinned):
        return lax.cond(twinned.any(), best_parting, lambda: constant)
    return best_parting()


def _descend_wells(objective: Objective, margin: Array, start: Array, blocks: Any) -> Array:
    """Descend, and again from any deeper well."""
    if objective.coupled or len(start) > FEW_OUTPUTS:
        return _descend(objective, margin, start, blocks)

    def attempt(loop: tuple) -> tuple:
        start, _, count = loop
        bottom = _descend(objective, margin, start, blocks)
        best = deeper_well(objective, margin, bottom)
        if is_traced(best) or not np.array_equal(best, bottom):
            best = _lowest(objective, margin, jnp.stack([bottom, best]))
        new, bottom, start = map(numpy_for(best).asarray, (best, bottom, start))
        return best, (new != bottom).any() & (new != start).any() & (count < len(start)), count + 1

    loop = start, True, 0
    if is_traced((objective, margin, start)):
        return lax.while_loop(lambda loop: loop[1], attempt, loop)[0]
    while loop[1]:
        loop = attempt(loop)
    return loop[0]


def _is_flat(objective: Objective, scores: Array) -> bool:
    g = evaluate_rows(objective, scores)[1]
    if is_traced(g):
        return False
    g = np.asarray(g)
    return bool(np.isfinite(g).all() and abs(g.sum()) <= _COUPLED_FLATNESS * np.abs(g).sum())


@cached_jit()
def _lowest(objective: Objective, margin: Array, constants: Array) -> Float[Array, " k"]:
    def value(constant: Array) -> Array:
        terms, g = objective.evaluate(margin + constant[:, None])
        return jnp.where(jnp.isfinite(terms.sum() + g.sum()), terms.sum(), jnp.inf)

    return constants[jnp.argmin(lax.map(value, constants))]


def _choose_blocks(
    objective: Objective, margin: Array, start: Array, mixed: bool
) -> Bool[np.ndarray, "blocks k"]:
    """The outputs that move together.

    Moving all at once takes far fewer passes, but suits only outputs of one kind: a location and a
    scale would mislead each other.
    """
    k = len(start)
    apart = k <= _ALWAYS_APART or mixed
    if not apart and k <= _MOST_APART:
        g = evaluate_rows(objective, moved_by(margin, start))[1]
        # A softmax's outputs are of one kind, and it shows in gradients that sum to zero.
        apart = is_traced(g) or np.abs(np.sum(g, axis=0)).sum() > 1e-4 * np.abs(g).sum()
    return np.eye(k, dtype=bool) if apart else np.ones((1, k), bool)


@cached_jit()
def _best_guess(objective: Objective, margin: Array, guesses: Array) -> Float[Array, " k"]:
    if objective.coupled:  # these are costly, and mostly the same at every constant
        objective, margin = objective.sampled(margin)

    def look(guess: Array) -> tuple[Array, Array, Array]:
        terms, g = objective.evaluate(margin + guess)
        return terms.sum(), _signal(finite_or_zero(g)).sum(), jnp.abs(finite_or_zero(g)).sum()

    values, signal, size = lax.map(look, guesses)
    usable = jnp.isfinite(values)
    if len(margin) == 1:  # a typical target says nothing about several outputs of different kinds
        usable &= size >= _SIGNAL_KEPT * signal[usable.argmax()]
        # Rounding must not choose for a shift-invariant loss, or the order of the rows would.
        least = jnp.min(values, where=usable, initial=jnp.inf)
        usable &= values <= least + 1e-4 * jnp.abs(least)
    return jnp.full(len(margin), guesses[usable.argmax()])


def _signal(g: Float[Array, "k n"]) -> Float[Array, " k"]:
    """The part of the gradient that no constant can remove, as its rows pull against each other."""
    return jnp.abs(g).sum(axis=1) - jnp.abs(g.sum(axis=1))


def _twins(g: Float[Array, "k n"]) -> Bool[Array, "k k"]:
    """Which outputs have the same gradient, judged by one random projection."""
    terms = g * noise(None, 0, g[:1])
    projection, size = terms.sum(axis=1), jnp.sqrt(g.shape[1]) * jnp.abs(terms).mean(axis=1)
    return jnp.abs(projection[:, None] - projection) <= 1e-5 * jnp.minimum(size[:, None], size)


@cached_jit()
def _twinned(objective: Objective, margin: Array, constant: Array) -> Bool[Array, " k"]:
    g = finite_or_zero(objective.evaluate(margin + constant[:, None])[1])
    return (_twins(g).sum(axis=1) > 1) & (g != 0).any(axis=1)


@cached_jit()
def _part(objective: Objective, margin: Array, constant: Array, twinned: Array, seed: Any) -> Array:
    scores = margin + constant[:, None]
    reach = _measure(objective, scores)[0]
    return constant + twinned * reach * noise(None, seed, scores[:, :1])[:, 0]


@cached_jit()
def _descend(
    objective: Objective, margin: Array, start: Float[Array, " k"], blocks: Bool[Array, "blocks k"]
) -> Float[Array, " k"]:
    """Minimise over one block of outputs after another until none moves."""
    several = len(start) > 1
    precision = 8 * float(np.finfo(margin.dtype).eps) if margin.dtype == np.float32 else 1e-10
    flatness = _COUPLED_FLATNESS if objective.coupled else precision

    def move_block(state: tuple[Array, Array], block: Array, first: Array) -> tuple[tuple, Array]:
        constant, stride = state
        terms, g = map(finite_or_zero, objective.evaluate(margin + constant[:, None]))
        total, flat = g.sum(axis=1), flatness * jnp.abs(g).sum(axis=1)

        def slopes(move: Array, direction: Array) -> Float[Array, " k"]:
            at = objective.evaluate(margin + (constant + move)[:, None])
            found = slopes_along(*at, direction[:, None]).sum(axis=1)
            climbed = at[0].sum() - terms.sum() > _HILL * jnp.abs(terms).sum()
            return jnp.where(climbed & (found.sum() <= 0), jnp.inf, found)

        moved = (_twins(g) & block).any(axis=1) if several else block
        direction = -jnp.sign(total) * (moved & (jnp.abs(total) > flat))
        step = direction * stride
        if len(blocks) < len(start):  # searched side by side, the outputs only propose a direction
            stop = Stop(slope=1e-3 * jnp.abs(total), rtol=1e-3, max_trials=24)
            line = lambda t: slopes(t * direction, direction)
            step = direction * find_crossing(line, total * direction, stride, stop).distance
        initial, smallest = (total * step).sum(), precision * jnp.abs(constant) + _SMALLEST_STEP
        left = _SLOPE_LEFT * several * initial
        resolution = jnp.where(step != 0, smallest / jnp.abs(step), jnp.inf).min()
        step *= find_crossing(
            lambda t: slopes(t * step, step).sum(keepdims=True) - left,
            (initial - left)[None],
            jnp.ones(1, step.dtype),
            Stop(jnp.maximum((flat * jnp.abs(step)).sum(), -left / 2), precision, 60, resolution),
        ).distance
        after, new_g = objective.evaluate(margin + (constant + step)[:, None])
        climbed = after.sum() - terms.sum() > _HILL / 2 * jnp.abs(terms).sum()  # up to its limit
        kept = jnp.abs(finite_or_zero(new_g)).sum(axis=1) >= _SIGNAL_KEPT * _signal(g)
        step *= kept & ~climbed
        if several:  # a gain that the loss cannot show is not worth another sweep
            step *= first | (-(total * step).sum() > precision / 100 * jnp.abs(terms).sum())
        significant = jnp.abs(step) > 4 * smallest
        stride = jnp.where(significant, jnp.abs(step), stride)
        return (constant + step, stride), significant.any()

    def sweep(loop: tuple) -> tuple:
        state, _, count = loop
        state, moved = lax.scan(partial(move_block, first=count == 0), state, blocks)
        return state, moved.any(), count + 1

    state = start, jnp.where(start == 0, 1, jnp.abs(start) / 4)
    end = lax.while_loop(lambda loop: loop[1] & (loop[2] < _MAX_SWEEPS), sweep, (state, True, 0))
    return end[0][0]
