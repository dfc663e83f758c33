"""Where a fit or a prediction runs: on one device, or on a mesh of them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxboost.devices import chosen_device, default_device, find_device, stays_in_jax
from jaxboost.pytrees import is_traced, is_transforming

AXIS = "rows"


@dataclass(frozen=True)
class Placement:
    """With no field, arrays are left to JAX.

    Attributes:
        device: The one device, or this process's first in the mesh.
        mesh: The devices that share the rows, along the one automatic axis `AXIS`.
        given: The mesh as the user made it, if the user's arrays are on it.
    """

    device: Any = None
    mesh: Any = None
    given: Any = field(default=None, compare=False)

    @property
    def platform(self) -> str:
        if self.device is None and chosen_device() is None:
            return jax.default_backend()
        return (self.device or default_device()).platform

    @contextmanager
    def active(self) -> Generator[None]:
        """New arrays go to the device, whatever `jax.set_mesh` has said."""
        with ExitStack() as stack:
            if not jax.sharding.get_abstract_mesh().empty:
                if not is_transforming():
                    stack.enter_context(jax.set_mesh(None))
                elif self.mesh is not None:
                    raise ValueError(
                        "A fit on a mesh cannot be transformed under jax.set_mesh. Call the "
                        "transformed function inside `with jax.set_mesh(None):`."
                    )
            if self.device is not None:
                stack.enter_context(jax.default_device(self.device))
            yield

    def take(self, X: Any) -> Any:
        """The result of `read_features`, moved only if the kernels cannot read it where it is."""
        if not stays_in_jax(X):
            return X
        if self.mesh is None:
            return np.asarray(X) if self.platform == "cpu" and not is_traced(X) else self.put(X)
        if not is_traced(X):
            return with_auto_axes(X)
        spec = PartitionSpec() if len(X) % self.mesh.size else PartitionSpec(AXIS)
        return move(X, NamedSharding(self.mesh, spec))

    def put(self, tree: Any) -> Any:
        """Arrays on the one device, or whole on each device of one process's mesh."""
        if self.mesh is not None:
            return jax.tree.map(
                partial(move, target=NamedSharding(self.mesh, PartitionSpec())), tree
            )
        if self.device is None:
            return jax.device_put(tree)
        # `jit` heeds a sharding, and ignores a bare device.
        return jax.device_put(tree, make_single_device_sharding(self.device), may_alias=True)

    def hand_back(self, tree: Any) -> Any:
        """Traced results on the user's own mesh, where they can meet the user's other arrays."""
        if self.given is None:
            return tree
        whole = NamedSharding(self.given, PartitionSpec())
        return jax.tree.map(lambda a: move(a, whole) if isinstance(a, jax.Array) else a, tree)


def choose_placement(tables: Sequence[Any], device: Any = None, mesh: Any = None) -> Placement:
    """Unless told, where JAX has put the first table, or else on its default device."""
    if device is not None and mesh is not None:
        raise ValueError("device= and mesh= each say where to train. Drop one of the two.")
    X, chosen = tables[0], chosen_device()
    if device is None and mesh is None and isinstance(X, jax.Array) and not is_traced(X):
        if len(X.devices()) > 1:
            mesh = X.sharding.mesh
        elif X.committed or chosen is None:
            device = X.device
    if mesh is not None:
        return _on_mesh(mesh, tables)
    elsewhere = any(stays_in_jax(table) and not is_traced(table) for table in tables)
    follows_jit = isinstance(X, jax.Array) and is_traced(X)
    if device is None and (follows_jit or (chosen is None and not elsewhere)):
        return Placement()
    device = default_device() if device is None else find_device(device)
    # Committing arrays to where they would be anyway would compile every program again.
    usual = chosen is None and device.platform == "cpu" and device == default_device()
    return Placement(None if usual else device)


def _on_mesh(mesh: Mesh, tables: Sequence[Any]) -> Placement:
    flat = Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))
    return Placement(flat.local_devices[0], flat, None if mesh_of(tables) is None else mesh)


def move(array: Any, target: NamedSharding) -> Any:
    """`jax.device_put`, with a gradient that goes back to the mesh that the array was on."""
    if not is_traced(array) or (mesh := mesh_of(array)) is None:
        return jax.device_put(array, target)
    mesh = Mesh(target.mesh.devices.reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    return jax.device_put(array, target, src=NamedSharding(mesh, sharding_of(array).spec))


def mesh_of(tree: Any) -> Any:
    """The mesh of the first array that is on one, or None. A traced array's mesh is abstract."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty:
            return sharding_of(array).mesh
    return None


def sharding_of(array: Any) -> Any:
    return jax.typeof(array).sharding if is_traced(array) else array.sharding


def row_axes(array: Any) -> Any:
    """The mesh axes that its rows are sharded over, as far as that is known."""
    return None if mesh_of(array) is None else (*sharding_of(array).spec, None)[0]


def sharded_like(array: Any, tree: Any) -> Any:
    """Sharded by rows alone, as `array` is, where JAX wants that said. For use inside `jit`."""
    if (mesh := mesh_of(array)) is None or not mesh.explicit_axes:
        return tree
    return jax.sharding.reshard(tree, NamedSharding(mesh, PartitionSpec(row_axes(array))))


def take_rows(X: Any, rows: Any) -> Any:
    """`X[rows]`, which JAX refuses for some sharded arrays."""
    with Placement().active():
        return with_auto_axes(X)[rows]


def with_auto_axes(X: Any) -> Any:
    """The same shards, typed so that XLA may work out how to index them."""
    if not isinstance(X, jax.Array) or is_traced(X) or mesh_of(X) is None:
        return X
    mesh = X.sharding.mesh
    mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(X, NamedSharding(mesh, X.sharding.spec))
