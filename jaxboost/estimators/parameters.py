"""An estimator whose constructor comes from a table, and whose pickle can hold a lambda."""

import inspect
import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, Self

import cloudpickle
from sklearn.base import BaseEstimator

from jaxboost.config import describe_unknown
from jaxboost.losses.links import LINKS, link_name


class Parameterised(BaseEstimator):
    """A subclass that sets `_defaults`, and no `__init__`, gets one that takes those names.

    scikit-learn reads `get_params` and `repr` from its signature. The first name may be positional.
    """

    _defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, *first: Any, **params: Any) -> None:
        """For subclasses with an `__init__` of their own, and for type checkers."""
        _make_init(self._defaults)(self, *first, **params)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_defaults" in vars(cls) and "__init__" not in vars(cls):
            setattr(cls, "__init__", _make_init(cls._defaults))  # noqa: B010

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name. An unknown one is an error that suggests the nearest."""
        known = list(self.get_params())
        for name in params:
            if name.partition("__")[0] not in known:
                raise ValueError(describe_unknown(name, known))
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        # scikit-learn's private attributes stay outside, as they can refer back to the estimator.
        public = {name: state.pop(name) for name in list(state) if not name.startswith("_")}
        return state | {"public": pickle_with_code(public)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        public = pickle.loads(state.pop("public"))
        super().__setstate__(state | public)


def _make_init(defaults: dict[str, Any]) -> Callable[..., None]:
    either, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(name, keyword if i else either, default=default)
        for i, (name, default) in enumerate(defaults.items())
    ]
    signature = inspect.Signature(parameters)

    def __init__(self: Any, *first: Any, **params: Any) -> None:
        for name in params.keys() - defaults.keys():
            raise TypeError(describe_unknown(name, list(defaults)))
        for name, value in (defaults | signature.bind(*first, **params).arguments).items():
            setattr(self, name, value)

    own = inspect.Parameter("self", either)
    vars(__init__)["__signature__"] = inspect.Signature([own, *parameters])
    return __init__


def pickle_with_code(value: Any) -> bytes:
    """A pickle that can hold lambdas and closures."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Built-in links go by name: a copy is not recognised, so `Model.save` could not name it."""

    def reducer_override(self, obj: Any) -> Any:
        if name := link_name(obj):
            return _built_in_link, (name,)
        return super().reducer_override(obj)


def _built_in_link(name: str) -> Callable[..., Any]:
    return LINKS[name]
