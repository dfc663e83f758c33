"""Processes that are killed or forked."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from tests.support.plain import X_NEW, X, fit, noise, rms, squared
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and fork")
Y = X[:, 0] * X[:, 1] + 0.1 * noise()


def start(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"NUMBA_NUM_THREADS": "2"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_a_fit_killed_while_it_saves_continues_from_the_save_before(tmp_path):
    code = """
    import os, sys
    from tests.runtime.test_killed_and_forked import X, Y, fit, squared

    def hang(_):
        print("saving", flush=True)
        sys.stdin.read()

    def save(progress):
        if progress.iteration == 29:
            os.fsync = hang
        if progress.iteration % 10 == 9:
            progress.model.save(sys.argv[1])

    fit(squared, X, Y, n_estimators=100, callbacks=[save])
    """
    with start(code, tmp_path / "model") as child:
        assert child.stdout.readline() == "saving\n"
        child.send_signal(signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
    saved, whole = jb.load(tmp_path / "model"), fit(squared, X, Y, n_estimators=100)
    assert saved.n_rounds == 20
    assert rms(saved.predict(X) - whole.predict(X, n_rounds=20)) < 1e-3
    resumed = fit(squared, X, Y, n_estimators=80, init_model=saved)
    assert resumed.n_rounds == 100
    assert_array_equal(resumed.predict(X, n_rounds=20), saved.predict(X))
    errors = [rms(m.predict(X_NEW) - X_NEW[:, 0] * X_NEW[:, 1]) for m in (resumed, whole, saved)]
    assert errors[0] < 1.1 * errors[1] < errors[2]


def test_a_forked_server_predicts():
    """The child has none of its parent's threads. A link would need JAX's."""
    code = """
    import os, signal, warnings
    import numpy as np
    import jaxboost as jb
    from tests.support.model_files import FORMAT_1, TABLE

    model, rows = jb.load(FORMAT_1), TABLE.iloc[np.arange(200_000) % len(TABLE)]
    uses = model.predict_raw, model.apply, lambda rows: model.shap_values(rows[:1000])
    expected = [use(rows) for use in uses]
    warnings.simplefilter("ignore")  # Python and JAX both warn of threads
    if os.fork() == 0:
        signal.alarm(900)
        print(all((use(rows) == before).all() for use, before in zip(uses, expected)), flush=True)
        os._exit(0)
    os.wait()
    """
    with start(code) as child:
        assert child.communicate()[0] == "True\n"


def test_what_needs_jax_after_a_fork_is_an_error():
    code = """
    import os, pickle, signal, warnings
    import jax.numpy as jnp
    import numpy as np
    import jaxboost as jb
    from jaxboost import xgb
    from tests.support.plain import X, fit, squared

    def double(raw):
        return 2 * raw

    y, few = X[:, 0] ** 2, {"n_estimators": 1}
    built_in, own = (fit(jb.Loss(squared, link=f), X, y, **few) for f in (jnp.exp, double))
    training, rows = jb.init(squared, X, y), xgb.DMatrix(X, y)
    booster = xgb.Booster({"base_score": 0.5})
    booster.start(rows)
    uses = {
        "fit": lambda: fit("absolute", X, y),
        "step": lambda: jb.step(training),
        "cv": lambda: jb.cv("absolute", X, y),
        "refit": lambda: jb.refit(own, "absolute", (X, y)),
        "influence": lambda: jb.influence(squared, (X, y), (X, y)),
        "classifier": lambda: jb.Classifier(objective=jb.losses.logistic.fn).fit(X, y > 0.3),
        "built-in link": lambda: built_in.predict(X[:1]),
        "own link": lambda: own.predict(X),
        "sample": lambda: jb.losses.normal.sample(np.ones((3, 2))),
        "xgb.train": lambda: xgb.train({"objective": "reg:pseudohubererror"}, rows),
        "Booster.eval": lambda: booster.eval(rows),
    }
    expected = own.predict_raw(X)
    warnings.simplefilter("ignore")
    if os.fork() == 0:
        signal.alarm(120)
        for name, use in uses.items():
            try:
                print(name, "gave", type(use()), flush=True)
            except RuntimeError as error:
                assert "forked after JAX had started" in str(error)
        print((pickle.loads(pickle.dumps(own)).predict_raw(X) == expected).all(), flush=True)
        os._exit(0)
    os.wait()
    """
    with start(code) as child:
        assert child.communicate()[0] == "True\n"


def test_a_fork_before_jax_starts_leaves_it_working():
    code = """
    import os, signal, sys, warnings
    import jax.numpy as jnp
    import numpy as np
    import jaxboost as jb
    from tests.support.model_files import FORMAT_1, TABLE

    model = jb.load(FORMAT_1)
    warnings.simplefilter("ignore")
    if os.fork() == 0:
        signal.alarm(900)
        print(np.allclose(model.predict(TABLE).sum(axis=1), 1), flush=True)
        os._exit(0)
    os.wait()
    """
    with start(code) as child:
        assert child.communicate()[0] == "True\n"
