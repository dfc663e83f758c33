"""`find_crossing` against SciPy and closed forms, and the rules by which it stops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq

from jaxboost.objective.line_search import FARTHEST, Shortcuts, Stop, find_crossing

TIGHT = Stop(slope=0.0, rtol=1e-5, max_trials=100)
GUESSES = np.logspace(-9, 9, 19)


def search(slope, guess, stop=TIGHT, **shortcuts):
    """The result, and the distances that were tried: `(trials, lines)`."""
    guess, trials = jnp.atleast_1d(jnp.asarray(guess, jnp.float32)), []

    def watched(t):
        jax.debug.callback(lambda t: trials.append(np.array(t)), t, ordered=True)
        return slope(t)

    initial = slope(jnp.zeros_like(guess))
    found = jax.device_get(find_crossing(watched, initial, guess, stop, Shortcuts(**shortcuts)))
    jax.effects_barrier()
    return found, np.reshape(trials, (-1, len(guess)))


def jump_at(place):
    return lambda t: jnp.where(t < place, -1.0, 1.0)


@pytest.mark.parametrize(
    "slope",
    [
        lambda t, xp=jnp: t - 3,
        lambda t, xp=jnp: xp.exp(t) - 50,
        lambda t, xp=jnp: xp.tanh(t - 7) + 0.5,
        lambda t, xp=jnp: xp.log1p(t) - 4,
        lambda t, xp=jnp: (t - 2) ** 3,
    ],
    ids=["linear", "overflowing", "saturating", "concave", "inflected"],
)
def test_a_smooth_slope_crosses_where_scipy_says_from_any_guess(slope):
    found, _ = search(slope, GUESSES)
    assert_allclose(found.distance, brentq(slope, 0, 100, args=(np,), maxiter=500), rtol=2e-5)
    assert_allclose(found.slope_at_guess, slope(jnp.float32(GUESSES)), rtol=1e-5)


def test_a_linear_slope_near_its_guess_takes_one_more_trial():
    found, trials = search(lambda t: 2 * t - 6, [2.0, 4.0], TIGHT._replace(slope=1e-5))
    assert_allclose(found.distance, 3, rtol=1e-6)
    assert len(trials) == 2


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9])
def test_the_steps_of_a_pinball_loss_cross_at_the_quantile(level):
    y = np.random.default_rng(0).lognormal(size=101).astype(np.float32)
    found, _ = search(lambda t: (t[:, None] > y).mean(axis=1) - level, GUESSES)
    assert_allclose(found.distance, np.quantile(y, level, method="inverted_cdf"), rtol=2e-5)


def test_a_flat_valley_is_entered():
    found, _ = search(lambda t: t - jnp.clip(t, 2, 5), GUESSES)
    assert ((found.distance >= 2 - 1e-4) & (found.distance <= 5)).all()


def test_a_line_that_does_not_descend_stays_at_zero():
    initial = jnp.array([0, 1, jnp.inf, jnp.nan, -1e-4, -1])
    stop = TIGHT._replace(slope=1e-3)
    found, trials = search(lambda t: initial + t, np.full(6, 9), stop)
    assert_allclose(found.distance, [0, 0, 0, 0, 0, 1], atol=1e-3)
    assert not found.distance[:5].any() and not trials[:, :5].any()
    assert len(search(lambda t: 1 + t, 9)[1]) == 0


@pytest.mark.parametrize("outside", [np.nan, np.inf])
def test_a_slope_that_is_not_finite_has_gone_too_far(outside):
    within, _ = search(lambda t: jnp.where(t < 4, t - 3, outside), GUESSES)
    assert_allclose(within.distance, 3, rtol=2e-5)
    at_the_edge, _ = search(lambda t: jnp.where(t < 4, t - 30, outside), GUESSES)
    assert_allclose(at_the_edge.distance, 4, rtol=2e-5)
    assert (at_the_edge.distance < 4).all()
    nowhere, _ = search(lambda t: jnp.where(t > 0, outside, -1), GUESSES)
    assert_array_equal(nowhere.distance, 0)


def test_a_line_with_no_crossing_ends_far_away_and_finite():
    found, trials = search(lambda t: -1 - 1 / (1 + t), GUESSES)
    assert (found.distance > FARTHEST).all() and np.isfinite(found.distance).all()
    assert len(trials) < 20


def test_many_lines_of_any_scale_do_not_disturb_each_other():
    rng = np.random.default_rng(0)
    root, size, guess = np.float32(10 ** rng.uniform(-12, 12, (3, 1000)))
    kinked = np.arange(1000) % 2 == 0

    def of(lines):
        def slope(t):
            error = t / root[lines] - 1
            return size[lines] * jnp.where(kinked[lines], jnp.sign(error), jnp.arctan(error))

        return search(slope, guess[lines])[0].distance

    together = of(slice(None))
    assert_allclose(together, root, rtol=2e-5)
    for line in range(4):
        assert_allclose(of(slice(line, line + 1)), together[line], rtol=1e-6)


def test_a_line_stops_at_the_first_trial_whose_slope_is_within_its_tolerance():
    tolerance = np.float32([0.5, 0.1, 1e-2, 1e-4])
    stop = Stop(tolerance, rtol=0.0, max_trials=100)
    found, trials = search(lambda t: jnp.sqrt(t) - 3, np.full(4, 0.01), stop)
    first = (np.abs(np.sqrt(trials) - 3) <= tolerance).argmax(axis=0)
    assert_array_equal(found.distance, trials[first, np.arange(4)])
    assert first[0] < first[-1] == len(trials) - 1


@pytest.mark.parametrize(("rtol", "atol"), [(0.1, 0), (1e-4, 0), (0, 20), (0, 0.05), (0.01, 7)])
def test_a_line_stops_at_the_first_bracket_that_is_narrow_enough(rtol, atol):
    found, trials = search(jump_at(700), 1, Stop(0.0, rtol, 100, atol))
    tried = trials[:, 0]
    low = np.maximum.accumulate(np.where(tried < 700, tried, 0))
    high = np.minimum.accumulate(np.where(tried < 700, np.inf, tried))
    narrow = [b < np.inf and b - a <= atol + rtol * b for a, b in zip(low, high, strict=True)]
    assert narrow.index(True) == len(tried) - 1
    assert low[-1] <= found.distance[0] <= high[-1]


@pytest.mark.parametrize("most", [1, 3])
def test_a_search_that_runs_out_of_trials_stays_short_of_the_crossing(most):
    found, trials = search(jump_at(1e6), 1, TIGHT._replace(max_trials=most))
    assert len(trials) == most
    assert found.distance[0] == trials.max() < 1e6


def test_only_the_guess_can_be_accepted_at_once():
    found, _ = search(lambda t: t - 3, [2.9, 100], accept_guess=lambda slopes: abs(slopes) < 50)
    assert_allclose(found.distance, [2.9, 3], rtol=2e-5)


def test_light_lines_are_left_open_once_their_bracket_is_narrow():
    def slope(t):
        return jnp.array([100 * (t[0] - 1), jump_at(1e4)(t[1])])

    found, trials = search(slope, [1, 1], open_share=0.05)
    tried = trials[:, 1]
    low, high = tried[tried < 1e4].max(), tried[tried >= 1e4].min()
    assert low < found.distance[1] < high
    assert 2 * low < high <= 4 * low
    heavy_enough, _ = search(slope, [1, 1], open_share=0.005)
    assert_allclose(heavy_enough.distance, [1, 1e4], rtol=2e-5)
