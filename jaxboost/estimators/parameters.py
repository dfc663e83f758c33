"""scikit-learn's protocol, with a constructor from a table and a pickle that can hold a lambda."""

import copy
import inspect
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, Self

import cloudpickle
import jax
from jax.sharding import Mesh
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxboost.config import describe_unknown
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.devices import name_device


class Parameterised(PicklesByPublicName, BaseEstimator):
    """A subclass that sets `_defaults`, and no `__init__`, gets one that takes those names.

    scikit-learn reads `get_params` and `repr` from its signature. The first name may be positional.
    """

    _defaults: ClassVar[dict[str, Any]] = {}
    _result: ClassVar[str]  # the attribute that `fit` sets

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

    def _trained(self) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # for its error
        return getattr(self, self._result)

    def __sklearn_is_fitted__(self) -> bool:
        return self._result in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def __sklearn_clone__(self) -> Self:
        held = {k: v for k, v in vars(self).items() if isinstance(v, jax.Device | Mesh)}
        if not held:  # devices cannot be copied, so `__getstate__` leaves them out of a copy
            return super().__sklearn_clone__()
        return copy.copy(self).__sklearn_clone__().set_params(**held)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        # scikit-learn's private attributes stay outside, as they can refer back to the estimator.
        public = {name: state.pop(name) for name in list(state) if not name.startswith("_")}
        if isinstance(public.get("device"), jax.Device):  # devices belong to one process
            public["device"] = name_device(public["device"])
        if "mesh" in public:
            public["mesh"] = None
        return state | {"public": cloudpickle.dumps(public)}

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
