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
    """The child has none of its parent's threads. A link would need JAX's, and hang."""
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
