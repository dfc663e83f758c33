"""A user's link as it stood at the fit, whatever happens later to the values that it reads."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxboost.losses.links import link_name
from jaxboost.model.spec import UnsavedLink
from jaxboost.objective.signatures import choose_dtypes, named_arguments, shapes, trace_explained
from jaxboost.runtime.arrays import is_traced, outside_transformations, real_dtype
from jaxboost.runtime.forks import jax_would_hang
from jaxboost.runtime.jaxprs import Traced, to_bytes, with_numbers_as_constants

Row = tuple[Any, dict[str, Any], PyTree]  # a raw score, the extras that the link names, and params


class Record(NamedTuple):
    """One trace of a link. A pickle holds these fields, and cannot hold the trace itself."""

    x64: bool
    example: Row  # made-up values of the types that it was traced on
    digest: bytes
    constants: list[Any]  # every array and float that it read
    value: list[np.ndarray] | None = None  # at the example, once it has been pickled


class FrozenLink:
    """Traces of `fn`, one for each type of row. It can be called as `fn` can.

    For a new type, or after unpickling, `fn` is traced again, and must agree with the records.
    """

    def __init__(self, fn: Callable[..., Any], records: Any = ()) -> None:
        self.fn, self.__name__ = fn, getattr(fn, "__name__", "a function")
        self._records = {_type_of(r.x64, r.example): r for r in map(Record._make, records)}
        self._traces: dict[Any, Traced] = {}
        with suppress(ValueError):  # some built-in callables have none
            self.__signature__ = inspect.signature(fn)

    def __call__(self, raw: Array, **named: Any) -> Any:
        params = named.pop("params", None)
        return self.traced(*shapes((raw, named, params)))(raw, named, params)

    def traced(self, *row: Any) -> Traced:
        x64 = real_dtype() == np.float64
        if (key := _type_of(x64, row)) in self._traces:
            return self._traces[key]
        fn, record = _trace(self.fn, row), self._records.get(key)
        if is_traced(fn.constants):  # they belong to a transformation, and cannot outlive it
            return fn
        if record is None:
            self._require_unchanged()
            example = jax.tree.map(lambda a: np.full(a.shape, 0.75).astype(a.dtype), row)
            # In jax 0.12, its own subclass of NumPy's arrays does not survive pickling.
            plain = [np.asarray(a) if isinstance(a, np.ndarray) else a for a in fn.constants]
            self._records[key] = Record(x64, example, fn.program.digest, plain)
        elif record.digest == fn.program.digest:
            fn = replace(fn, constants=record.constants)
        # Another version of JAX, or a rewritten function, may still compute the same.
        elif record.value is None or not _are_close(_evaluate(fn, record), record.value):
            raise self._changed()
        self._traces[key] = fn
        return fn

    def _require_unchanged(self) -> None:
        for record in list(self._records.values())[:1]:
            with jax.enable_x64(record.x64):
                row = shapes(record.example)
                if _identity(_trace(self.fn, row)) != _identity(self.traced(*row)):
                    raise self._changed()

    def _changed(self) -> ValueError:
        return ValueError(
            f"The link {self.__name__}, or a value that it reads, has changed since the fit, and "
            "the model has no trace of the old one for these inputs. Restore it, or use "
            "predict_raw."
        )

    def records(self) -> list[tuple]:
        """For a pickle, as plain tuples."""
        for key, record in list(self._records.items()):
            if record.value is None and key in self._traces and not jax_would_hang():
                self._records[key] = record._replace(value=_evaluate(self._traces[key], record))
        return list(map(tuple, self._records.values()))

    def __reduce__(self) -> tuple:
        return FrozenLink, (self.fn, self.records())

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenLink":
        return self

    # The link is part of a model's pytree structure, which like models must share.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenLink) and (self is other or self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self.__name__)

    def _key(self) -> Any:
        for record in self._records.values():
            return self.fn, record.digest, list(map(to_bytes, record.constants))
        return id(self)


def freeze(link: Any, n_outputs: int | None, extras: dict[str, Any] | None, params: PyTree) -> Any:
    """Trace a link now. Without `extras`, those that it needs are taken to be numbers.

    If that fails, its first use traces it, and reports any mistake.
    """
    if link is None or link_name(link) or isinstance(link, UnsavedLink):
        return link
    frozen = link if isinstance(link, FrozenLink) else FrozenLink(link)
    raw = np.zeros((1, n_outputs) if n_outputs else 1)
    # Classifiers, and models of centred targets, apply the link in float64.
    for x64 in sorted({real_dtype() == np.float64, True}):
        with suppress(Exception), jax.enable_x64(x64):
            trace_link(frozen, raw, _numbers_for(link) if extras is None else extras, params)
    return frozen


def original(link: Any) -> Any:
    return link.fn if isinstance(link, FrozenLink) else link


def link_arguments(link: Callable[..., Any] | None, extras: Any, params: PyTree) -> list[str]:
    if link is None or link_name(link):
        return []
    return named_arguments(link, 1, extras, ["params"] * (params is not None), "link")


def trace_link(
    link: Any, raw: Any, extras: dict[str, Any], params: PyTree
) -> tuple[dict[str, Any], Traced]:
    """The extras that the link names, and the link as `fn(raw, extras, params)` of one row."""
    names = link_arguments(link, extras, params)
    traced = link.traced if isinstance(link, FrozenLink) else lambda *row: _trace(link, row)
    own = shapes(params) if "params" in names else None

    def attempt(inputs: dict[str, Any]) -> Traced:
        return traced(shapes(raw, 1), shapes(inputs, 1), own)

    return choose_dtypes({name: extras[name] for name in names if name != "params"}, attempt)


def _trace(link: Callable[..., Any], row: tuple) -> Traced:
    def call(raw: Array, inputs: dict[str, Any], params: PyTree) -> Any:
        return link(raw, **inputs, **({} if params is None else {"params": params}))

    return with_numbers_as_constants(trace_explained("link", call, *row))


def _numbers_for(link: Callable[..., Any]) -> dict[str, np.ndarray]:
    with suppress(ValueError):
        _, *named = inspect.signature(link).parameters.values()
        needed = (p for p in named if p.default is p.empty and p.kind != p.VAR_KEYWORD)
        return {p.name: np.zeros(1) for p in needed if p.name != "params"}
    return {}


def _type_of(x64: bool, row: tuple) -> Any:
    leaves, structure = jax.tree.flatten(row)
    return x64, structure, *((a.shape, a.dtype) for a in leaves)


def _identity(fn: Traced) -> Any:
    return fn.program.digest, list(map(to_bytes, fn.constants))


def _evaluate(fn: Traced, record: Record) -> list[np.ndarray]:
    with outside_transformations(), jax.enable_x64(record.x64):
        return list(map(np.array, jax.tree.leaves(jax.jit(Traced.__call__)(fn, *record.example))))


def _are_close(new: list[np.ndarray], old: list[np.ndarray]) -> bool:
    close = partial(np.allclose, rtol=1e-5, atol=0, equal_nan=True)
    return [a.shape for a in new] == [a.shape for a in old] and all(map(close, new, old))
