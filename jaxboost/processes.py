"""Agreeing among the processes that share a mesh. With one process, nothing is sent."""

import pickle
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxboost.pytrees import is_transforming

_SMALLEST_MESSAGE = 4096  # sizes are rounded up, as each new one compiles a program


def spans_processes(mesh: Any) -> bool:
    if mesh is None or not mesh.is_multi_process:
        return False
    processes = sorted({device.process_index for device in mesh.devices.flat})
    if len(processes) != jax.process_count():
        raise ValueError(
            f"mesh has devices of processes {processes}. It must hold either only this process's "
            "devices, or some of every process's."
        )
    return True


def gather(mesh: Any, value: Any) -> list[Any]:
    """Every process's value, by process index. All of them must call this, in the same order."""
    if not spans_processes(mesh):
        return [value]
    if is_transforming():
        raise TypeError(
            "A fit whose mesh spans processes cannot run inside jax.jit, jax.grad or jax.vmap. "
            "Call it outside, or transform jb.step."
        )

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    bits = int(process_allgather(np.int32(len(message).bit_length())).max())
    padded = np.pad(message, (0, max(_SMALLEST_MESSAGE, 1 << bits) - len(message)))
    return [pickle.loads(part) for part in process_allgather(padded)]


@contextmanager
def together(mesh: Any) -> Generator[None]:
    """Fail in every process if one fails, so that none is left waiting. The block sends nothing."""
    try:
        yield
    except Exception as error:
        gather(mesh, f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(gather(mesh, None)):
        if failure is not None:
            raise RuntimeError(f"Process {process} failed with {failure}")


def require_same(mesh: Any, facts: dict[str, Any]) -> None:
    """Refuse if the processes differ in any of these, which the keys name."""
    first, *others = gather(mesh, facts)
    for process, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The processes must agree on {name}, but process 0 has {first.get(name)!r} "
                    f"and process {process} has {other.get(name)!r}."
                )
