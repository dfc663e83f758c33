"""A fitted model."""

import io
import os
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Float, Int, PyTree

from jaxboost.data.bins import as_matrix
from jaxboost.data.dataset import Data, as_data
from jaxboost.losses.links import link_name
from jaxboost.model import files, predict
from jaxboost.model.explain import importances, shap_values, trees_table
from jaxboost.model.frozen_link import FrozenLink, freeze, original
from jaxboost.model.predict import HostTrees
from jaxboost.model.spec import Linear, Spec, UnsavedLink, margin_rows
from jaxboost.model.validation import checked_trees
from jaxboost.objective.rounding import is_at_risk, warn_if_at_risk
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.arrays import AnyArray, as_real, is_traced, static
from jaxboost.runtime.devices import Placement, choose_placement, find_device, stays_in_jax
from jaxboost.runtime.threads import thread_count
from jaxboost.tree.forest import Forest


@register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model(PicklesByPublicName):
    """Boosted trees, or a linear model: an immutable pytree, made by `fit` or `load`.

    Attributes:
        forest: Every tree that was grown.
        intercept: `(outputs,)`. With `spec.offset` it makes `base_score`.
        best_iteration: The last round that predictions use, counted from 0.
        history: `history[set][name]` has the value after each round.
        loss_params: The loss's own parameters, as learned.
        linear: None, unless `booster="gblinear"`. Then `forest` is empty.
        settings: The rates, penalties and monotone signs that the leaves were solved with, and
            the `record` that lets `init_model` go on as if the fit had not stopped.
        max_nodes: A bound on a tree's size for a traced `refit`, or zero if all take equal room.
    """

    forest: Forest
    intercept: Float[AnyArray, " k"]
    best_iteration: Int[AnyArray, ""] | int
    history: dict[str, dict[str, Float[AnyArray, " rounds"]]]
    loss_params: PyTree
    spec: Spec = static()
    linear: Linear | None = None
    settings: dict[str, AnyArray | None] = field(default_factory=dict)
    max_nodes: int = static(default=0)

    def __post_init__(self) -> None:
        size = self.forest.size  # JAX builds models with other leaves than arrays, too
        if isinstance(size, np.ndarray) and size.ndim == 1 and size.dtype == np.int32:
            most = int(size.max(initial=0))
            if most * len(size) > np.size(self.forest.nodes.left):
                # Rounded up, so that models of one shape mostly share a pytree structure.
                vars(self)["max_nodes"] = 2 ** most.bit_length() - 1

    @property
    def base_score(self) -> Any:
        """The raw score that the trees, or `X @ coef.T`, add to."""
        score = self.intercept + np.array(self.spec.offset)
        if self.linear is not None:
            score = score + self.linear.at_origin()
        return score if self.spec.n_outputs else score[..., 0][()]

    @property
    def coef(self) -> Any:
        """The linear booster's coefficients: `(features,)`, or `(outputs, features)`."""
        if self.linear is None:
            raise AttributeError("This model has trees. Only booster='gblinear' gives a coef.")
        return self.linear.coef if self.spec.n_outputs else self.linear.coef[..., 0, :]

    @property
    def feature_names(self) -> list[str]:
        """The training table's column names, or "f0", "f1" and so on if X was an array."""
        schema = self.spec.schema
        return list(schema.names or (f"f{j}" for j in range(schema.n_features)))

    @property
    def n_rounds(self) -> int:
        """The rounds that were trained, which early stopping leaves above `best_iteration + 1`."""
        if self.linear is not None:
            return self.linear.n_rounds
        return self.forest.root.shape[-1] // self.spec.trees_per_round

    def predict(
        self,
        X: Any,
        *,
        base_margin: Any = None,
        extras: Any = None,
        n_rounds: int | None = None,
        device: Any = None,
    ) -> Any:
        """Predictions through the link: JAX arrays for a JAX `X`, and NumPy arrays otherwise.

        Args:
            X: Features, or a `Data`, which then holds the margin and the extras too.
            base_margin: Needed if training had one.
            extras: Those that the link names.
            n_rounds: Use the first rounds only. By default, those up to `best_iteration`.
            device: As in `fit`. By default where JAX has put X, or else its default device.
        """
        link = self.spec.link
        if isinstance(link, UnsavedLink):
            raise ValueError(
                f"This model has a custom link, {link.name}, and a file cannot hold code. "
                "Pass it to jb.load(path, link=...), or use predict_raw."
            )
        data = as_data(X, base_margin=base_margin, extras=extras)
        raw = self.predict_raw(data, n_rounds=n_rounds, device=device)
        if isinstance(raw, jax.Array) or is_traced(data.extras):
            for name in predict.link_arguments(link, data.extras, self.loss_params):
                warn_if_at_risk(f"extras[{name!r}]", data.extras.get(name))
            return predict.apply_link(link, raw, data.extras, self.loss_params)
        with nullcontext() if device is None else jax.default_device(find_device(device)):
            arguments = link, raw, data.extras, self.loss_params, self.spec.n_jobs
            given = [] if link is None else [data.base_margin, *data.extras.values()]
            wide = any(self.spec.offset) or any(map(is_at_risk, given))
            with jax.enable_x64(True) if wide else nullcontext():
                return predict.apply_link_on_host(*arguments)

    def predict_raw(
        self, X: Any, *, base_margin: Any = None, n_rounds: int | None = None, device: Any = None
    ) -> Any:
        """Raw scores, before the link: `(n,)`, or `(n, outputs)`. NumPy results are float64."""
        data, spec = self._with_margin(X, base_margin, "predict"), self.spec
        (features, placement), k = self._place(data, device), len(spec.offset)
        matrix, n_trees = as_matrix(features, spec.schema), self._count_trees(n_rounds)
        on_host = self._runs_on_host(features, placement)
        if self.linear is not None:
            scores = self.linear.scores(features)
        elif on_host:
            scores = self._host.scores(matrix, int(n_trees), k, thread_count(spec.n_jobs))
        elif len(self.forest.root):
            forest = _first_trees(self.forest, n_trees)
            scores = predict.walk_in_jax(forest, matrix, k, placement, spec.n_jobs)
        else:
            scores = jnp.zeros((k, len(data)))
        if isinstance(data.X, jax.Array):
            warn_if_at_risk("base_margin", data.base_margin)
        scores = self._add_base(scores, data)
        return _like(data, scores.T if spec.n_outputs else scores[0], placement)

    def apply(self, X: Any, *, n_rounds: int | None = None, device: Any = None) -> Any:
        """The leaf that each row reaches in each tree: `(n, trees)` node numbers."""
        self.require_trees("apply")
        data, spec = as_data(X), self.spec
        (features, placement), n_trees = self._place(data, device), self._count_trees(n_rounds)
        matrix = as_matrix(features, spec.schema)
        if self._runs_on_host(features, placement):
            leaves = self._host.leaves(matrix, int(n_trees), thread_count(spec.n_jobs))
        else:
            leaves = predict.walk_in_jax(self.forest, matrix, None, placement, spec.n_jobs)
            leaves = leaves if is_traced(n_trees) else leaves[:n_trees]
        return _like(data, leaves.T, placement)

    def importances(self, kind: str = "gain", *, n_rounds: int | None = None) -> np.ndarray:
        """One number for each feature, not normalised, and zero if no split uses it.

        Args:
            kind: "weight" counts the feature's splits. "gain" and "cover" are averages over them,
                and "total_gain" and "total_cover" are sums.
            n_rounds: As in `predict`.
        """
        forest = self.used_trees("importances", n_rounds)
        return importances(forest, self.spec.schema.n_features, kind)

    def shap_values(self, X: Any, *, base_margin: Any = None, n_rounds: int | None = None) -> Any:
        """Exact path-dependent SHAP values: `(n, features + 1)`, or `(n, outputs, features + 1)`.

        The last column is the bias, with the margin in it. Each row sums to `predict_raw`.
        """
        forest, spec = self.used_trees("shap_values", n_rounds), self.spec
        data = self._with_margin(X, base_margin, "shap_values")
        features = data.aligned(spec.schema)
        if is_traced((features, data.base_margin)):
            raise ValueError("Call shap_values outside jax.jit, jax.vmap and jax.grad.")
        matrix = as_matrix(jax.device_get(features), spec.schema)
        threads = thread_count(spec.n_jobs)
        values = shap_values(forest, matrix, len(spec.offset), spec.schema.n_features, threads)
        values[:, :, -1] = self._add_base(values[:, :, -1].T, data).T
        return _like(data, values if spec.n_outputs else values[:, 0], choose_placement([data.X]))

    def trees_table(self, *, n_rounds: int | None = None) -> dict[str, Any]:
        """A row for each node, as a dict of columns for pandas, Polars or Arrow."""
        return trees_table(self.used_trees("trees_table", n_rounds), self.spec, self.feature_names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that holds no code. An earlier one stays intact if this fails."""
        files.save(path, vars(self))

    def require_trees(self, use: str) -> None:
        """Refuse a use that makes no sense for the linear booster."""
        if self.linear is not None:
            raise ValueError(
                f"{use} needs trees, and booster='gblinear' keeps only one set of coefficients, "
                "model.coef."
            )

    def require_single(self, use: str) -> None:
        """Refuse a traced model, or a batch of them."""
        if is_traced(self) or self.forest.root.ndim != 1:
            raise ValueError(f"{use} takes one model, outside jax.jit, jax.vmap and jax.grad.")

    def used_trees(self, use: str, n_rounds: int | None = None) -> Forest:
        """The trees that `predict` would use, compact and in NumPy. Errors name the `use`."""
        self.require_trees(use)
        self.require_single(use)
        return checked_trees(self.forest, self.spec, int(self._count_trees(n_rounds)))

    def _with_margin(self, X: Any, base_margin: Any, use: str) -> Data:
        data = as_data(X, base_margin=base_margin)
        if self.spec.needs_margin and data.base_margin is None:
            raise ValueError(
                "This model was trained with a base_margin, so it needs one to predict: "
                f"{use}(X, base_margin=...), or zeros for the score without it."
            )
        return data

    def _add_base(self, scores: Any, data: Data) -> Any:
        """Add the intercept and the rows' margin to `(outputs, n)` scores."""
        intercept = self.intercept if is_traced(self.intercept) else np.asarray(self.intercept)
        terms: list[Any] = [intercept[:, None], np.array(self.spec.offset)[:, None]]
        if data.base_margin is not None:
            terms.append(margin_rows(data.base_margin, len(scores)))
        if isinstance(scores, np.ndarray) and not is_traced(terms):
            return predict.add_up(scores, terms, thread_count(self.spec.n_jobs))
        return sum(terms, scores)

    def _count_trees(self, n_rounds: int | None) -> Any:
        if n_rounds is None:
            return (self.best_iteration + 1) * self.spec.trees_per_round
        self.require_trees("n_rounds")
        if not isinstance(n_rounds, int | np.integer) or not 0 <= n_rounds <= self.n_rounds:
            raise ValueError(
                f"n_rounds must be an integer from 0 to {self.n_rounds}, not {n_rounds!r}."
            )
        return int(n_rounds) * self.spec.trees_per_round

    def _place(self, data: Data, device: Any) -> tuple[Any, Placement]:
        """The features, moved if they have to be. Sharded ones are read where they are."""
        features, placement = data.aligned(self.spec.schema), choose_placement([data.X], device)
        return placement.take(features) if placement.mesh is None else features, placement

    def _runs_on_host(self, features: Any, placement: Placement) -> bool:
        if self.forest.root.ndim != 1:
            raise ValueError(
                "This is a batch of models from jax.vmap. Use "
                "jax.vmap(lambda m: m.predict(X))(models), or take one out with "
                "jax.tree.map(lambda a: a[i], models)."
            )
        return self._is_checked and not stays_in_jax(features) and placement.platform == "cpu"

    @cached_property
    def _is_checked(self) -> bool:
        """Validate the trees before a kernel first sees them. Traced ones cannot be read."""
        if is_traced((self.forest, self.best_iteration)):
            return False
        checked_trees(self.forest, self.spec)
        return True

    @cached_property
    def _host(self) -> HostTrees:
        return HostTrees(self.forest)

    def __getstate__(self) -> dict[str, Any]:
        """The model's file, and what a file cannot hold."""
        file, link = io.BytesIO(), self.spec.link
        files.write(file, vars(self) | {"loss_params": None})
        return {
            "file": file.getvalue(),
            "link": None if link_name(link) or isinstance(link, UnsavedLink) else original(link),
            "link_records": link.records() if isinstance(link, FrozenLink) else [],
            "loss_params": self.loss_params,
            "n_jobs": self.spec.n_jobs,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "file" in state:  # version 0.1.0 pickled the fields themselves
            link, records = state["link"], state.get("link_records", ())
            link = None if link is None else FrozenLink(link, records)
            stored = files.read(io.BytesIO(state["file"]), link)
            spec = replace(stored["spec"], n_jobs=state["n_jobs"])
            writable = deepcopy({name: stored[name] for name in ("history", "linear")})
            state = stored | writable | {"spec": spec, "loss_params": state["loss_params"]}
        vars(self).update(state)
        self.__post_init__()

    def __copy__(self) -> "Model":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return Model(*deepcopy([getattr(self, part.name) for part in fields(self)], memo))

    def __repr__(self) -> str:
        spec = self.spec
        parts = [f"{self.n_rounds} rounds", f"{spec.schema.n_features} features"]
        if self.linear is not None:
            parts.insert(0, "linear")
        if spec.n_outputs:
            parts.append(f"{spec.n_outputs} outputs")
        if isinstance(self.best_iteration, int) and self.best_iteration >= 0:
            if self.best_iteration + 1 < self.n_rounds:
                parts.append(f"best_iteration={self.best_iteration}")
            for name, values in list(self.history.items())[-1:]:
                parts.append(f"{name} loss {values['loss'][self.best_iteration]:.5g}")
        return f"Model({', '.join(parts)})"


def load(path: str | os.PathLike[str], link: Any = None) -> Model:
    """Read a file written by `Model.save`. Pass the link again unless it was a built-in one."""
    stored = files.load(path)
    spec, own = stored["spec"], link_name(stored["spec"].link)
    if link is not None and own and link is not spec.link:
        raise ValueError(
            f"{os.fspath(path)!r} has the built-in link {own}, which link= would replace. Drop "
            "link=, or apply your function to predict_raw."
        )
    if link is not None:
        stored["spec"] = replace(
            spec, link=freeze(link, spec.n_outputs, None, stored["loss_params"])
        )
    return Model(**stored)


def _like(data: Data, result: Any, placement: Placement) -> Any:
    if is_traced(result):
        return result
    if isinstance(data.X, jax.Array):
        return predict.beside(
            data.X, as_real(result) if result.dtype.kind == "f" else result, placement
        )
    return np.asarray(result)


def _first_trees(forest: Forest, n_trees: Any) -> Forest:
    """Silence the later trees, as their number may be traced."""
    xp = jnp if is_traced((forest, n_trees)) else np
    end = xp.append(forest.root, len(forest.nodes.left))[n_trees]
    used = xp.arange(len(forest.nodes.left)) < end
    return forest._replace(nodes=forest.nodes._replace(value=forest.nodes.value * used[:, None]))
