"""From raw scores to predictions."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.padding import aligned_zeros, pad_rows, padded_size
from jaxboost.kernels.cpu.programs import kept
from jaxboost.losses.links import LINKS, link_name
from jaxboost.model.host import copy_rows
from jaxboost.native import thread_count
from jaxboost.placement import sharded_like
from jaxboost.steps.calling import choose_dtypes, named_arguments, shapes, trace_explained
from jaxboost.steps.tracing import Traced

_BUILT_IN = {link: jax.jit(jax.vmap(link)) for link in LINKS.values()}


def link_arguments(
    link: Callable[..., Any] | None, extras: Collection[str], params: Any
) -> list[str]:
    if link is None or link in _BUILT_IN:
        return []
    return named_arguments(link, 1, extras, ["params"] * (params is not None), "link")


def trace_link(
    link: Any, raw: Any, extras: dict[str, Any], params: Any
) -> tuple[dict[str, Any], Traced]:
    """The extras that the link names, and the link as `fn(raw, extras, params)` of one row."""
    names = link_arguments(link, extras, params)

    def call(raw: Array, inputs: dict[str, Any], params: Any) -> Any:
        return link(raw, **{name: (inputs | {"params": params})[name] for name in names})

    return choose_dtypes(
        {name: extras[name] for name in names if name != "params"},
        lambda inputs: trace_explained(
            "link", call, shapes(raw, 1), shapes(inputs, 1), shapes(params)
        ),
    )


def apply_link(link: Any, raw: Float[Any, "n ..."], extras: dict[str, Any], params: Any) -> Any:
    if link is None:
        return raw
    if link in _BUILT_IN:
        # The disk's look-up would double the time for one row.
        return _BUILT_IN[link](raw) if len(raw) == 1 else _map_built_in(link_name(link), raw)
    inputs, fn = trace_link(link, raw, extras, params)
    return _map_rows(fn, raw, inputs, params)


@kept(static_argnums=(0,))
def _map_built_in(name: str, raw: Array) -> Array:
    return jax.vmap(LINKS[name])(raw)


@kept()
def _map_rows(fn: Traced, raw: Array, inputs: dict[str, Any], params: Any) -> Any:
    return jax.vmap(fn, (0, 0, None))(raw, sharded_like(raw, inputs), params)


def apply_link_on_host(
    link: Any, raw: np.ndarray, extras: dict[str, Any], params: Any, n_jobs: int | None = None
) -> Any:
    """Padded, so that each new number of rows does not compile the link again."""
    if link is None:
        return raw
    n, threads = len(raw), thread_count(n_jobs)
    if n <= 1:
        return jax.tree.map(np.array, apply_link(link, raw, extras, params))
    dtype = jax.dtypes.canonicalize_dtype(raw.dtype)
    padded = copy_rows(raw, aligned_zeros((padded_size(n), *raw.shape[1:]), dtype), threads)
    padded[n:] = padded[n - 1]
    extras = jax.tree.map(lambda a: pad_rows(a, len(padded)), extras)
    return jax.tree.map(
        lambda a: copy_rows(np.asarray(a), np.empty((n, *a.shape[1:]), a.dtype), threads),
        apply_link(link, padded, extras, params),
    )
