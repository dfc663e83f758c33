"""Where a fit or a prediction runs: on one device, or on a mesh of them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxboost.devices import default_device, find_device, stays_in_jax
from jaxboost.pytrees import is_traced

AXIS = "rows"


@dataclass(frozen=True)
class Placement:
    """With neither field, arrays are left to JAX.

    Attributes:
        device: The one device, or this process's first in the mesh.
        mesh: The devices that share the rows, along the one automatic axis `AXIS`.
    """

    device: Any = None
    mesh: Any = None

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.device is None else self.device.platform

    @contextmanager
    def active(self) -> Generator[None]:
        """New arrays go to the device, whatever `jax.set_mesh` has said."""
        with ExitStack() as stack:
            if not jax.sharding.get_abstract_mesh().empty:
                stack.enter_context(self._without_ambient_mesh())
            if self.device is not None:
                stack.enter_context(jax.default_device(self.device))
            yield

    def _without_ambient_mesh(self) -> Any:
        try:
            return jax.set_mesh(None)
        except ValueError:  # which is how it says that a transformation is under way
            if self.mesh is None:
                return nullcontext()
            raise ValueError(
                "A fit on a mesh cannot be transformed under jax.set_mesh. Call the transformed "
                "function inside `with jax.set_mesh(None):`."
            ) from None

    def take(self, X: Any) -> Any:
        """The result of `read_features`, moved only if the kernels cannot read it where it is."""
        if not stays_in_jax(X):
            return X
        if self.mesh is None:
            return np.asarray(X) if self.platform == "cpu" and not is_traced(X) else self.put(X)
        if not is_traced(X):
            return with_auto_axes(X)
        spec = PartitionSpec() if len(X) % self.mesh.size else PartitionSpec(AXIS)
        return jax.device_put(X, NamedSharding(self.mesh, spec))

    def put(self, tree: Any) -> Any:
        """Arrays on the one device."""
        if self.device is None or self.mesh is not None:
            return jax.device_put(tree)
        # `jit` heeds a sharding, and ignores a bare device.
        return jax.device_put(tree, make_single_device_sharding(self.device), may_alias=True)


def choose_placement(tables: Sequence[Any], device: Any = None, mesh: Any = None) -> Placement:
    """Unless told, where JAX has put the first table, or else on its default device."""
    if device is not None and mesh is not None:
        raise ValueError("device= and mesh= each say where to train. Drop one of the two.")
    X, chosen = tables[0], jax.config.jax_default_device
    if device is None and mesh is None and isinstance(X, jax.Array) and not is_traced(X):
        if len(X.devices()) > 1:
            mesh = X.sharding.mesh
        elif X.committed or chosen is None:
            device = X.device
    if mesh is not None:
        return _on_mesh(mesh)
    elsewhere = any(stays_in_jax(table) and not is_traced(table) for table in tables)
    if device is None and chosen is None and not elsewhere:
        return Placement()
    device = default_device() if device is None else find_device(device)
    # Committing arrays to where they would be anyway would compile every program again.
    usual = chosen is None and device.platform == "cpu" and device == default_device()
    return Placement(None if usual else device)


def _on_mesh(mesh: Mesh) -> Placement:
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) != jax.process_count():
        raise ValueError(
            f"mesh has devices of processes {sorted(processes)}. It must hold either only this "
            "process's devices, or some of every process's."
        )
    flat = Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))
    return Placement(flat.local_devices[0], flat)


def mesh_of(tree: Any) -> Any:
    """The mesh of the first array that is on one, or None. A traced array's mesh is abstract."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty:
            return sharding_of(array).mesh
    return None


def sharding_of(array: Any) -> Any:
    return jax.typeof(array).sharding if is_traced(array) else array.sharding


def with_auto_axes(X: Any) -> Any:
    """The same shards, typed so that XLA may work out how to index them."""
    if is_traced(X) or mesh_of(X) is None:
        return X
    mesh = X.sharding.mesh
    mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(X, NamedSharding(mesh, X.sharding.spec))
