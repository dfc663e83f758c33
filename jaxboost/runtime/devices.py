"""Where a fit or a prediction runs: on one device, or on a mesh of them."""

import pickle
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxboost.runtime.arrays import device_put, is_traced, is_transforming
from jaxboost.runtime.forks import refuse_after_fork

_DLPACK_CPU = 1

AXIS = "rows"
# An array that each device holds whole, and ones with their rows on the first or second axis.
WHOLE, ROWS, COLUMNS = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)

_SMALLEST_MESSAGE = 4096  # sizes are rounded up, as each new one compiles a program


def find_device(device: Any) -> Any:
    """A `jax.Device` of this process, given as itself or by a name such as "cpu" or "cuda:1"."""
    if isinstance(device, jax.Device):
        if device.process_index != jax.process_index():
            raise ValueError(f"{device} is another process's. Use one of jax.local_devices().")
        return device
    platform, colon, index = device.partition(":") if isinstance(device, str) else ("", "", "")
    if not platform or (colon and not index.isdecimal()):
        raise ValueError(
            f"device must be a jax.Device or a name such as 'cpu' or 'cuda:1', not {device!r}."
        )
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError):
        raise ValueError(
            f"JAX has no device {device!r}. It found {', '.join(map(str, jax.local_devices()))}. "
            "Use one of those, or install JAX for the accelerator, as with 'jax[cuda13]'."
        ) from None


def name_device(device: Any) -> str:
    return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"


def chosen_device() -> Any:
    """What `jax.default_device` has set, or None."""
    return jax.default_device.value


def default_device() -> Any:
    chosen = chosen_device()
    return jax.local_devices()[0] if chosen is None else find_device(chosen)


def stays_in_jax(array: Any) -> bool:
    """Whether NumPy could read it only through a copy, or not at all."""
    if not isinstance(array, jax.Array):
        return False
    if isinstance(array, jax.core.Tracer):
        return True
    device, *others = array.devices()
    return bool(others) or device.platform != "cpu"


def from_dlpack(array: Any) -> Any:
    """A view of another library's array, such as CuPy's or PyTorch's. All else is left as it is."""
    if isinstance(array, np.ndarray | jax.Array) or not hasattr(type(array), "__dlpack__"):
        return array
    if len(getattr(array, "shape", ())) == 0:  # Arrow's columns export only some of their types
        return array
    if array.__dlpack_device__()[0] != _DLPACK_CPU:
        return _without_loss(array)
    return array if hasattr(array, "__array__") else np.from_dlpack(array)


def _without_loss(array: Any) -> Any:
    """On its device, or on the host if cutting it to 32 bits for JAX would change it."""
    canonical = {t: jax.dtypes.canonicalize_dtype(t) for t in map(np.dtype, ("f8", "i8", "u8"))}
    with jax.enable_x64(True):
        whole = jnp.from_dlpack(array)
        narrow = whole.astype(canonical.get(whole.dtype, whole.dtype))
        exact = narrow.dtype == whole.dtype or jnp.array_equal(narrow, whole, equal_nan=True)
        return narrow if exact else np.asarray(whole)


@dataclass(frozen=True)
class Placement:
    """With no field, arrays are left to JAX."""

    device: jax.Device | None = None  # the one device, or this process's first in the mesh
    mesh: Mesh | None = None  # the devices that share the rows, along the one automatic axis `AXIS`
    given: Mesh | None = field(default=None, compare=False)  # the user's, if their arrays are on it

    @property
    def platform(self) -> str:
        if self.device is None and chosen_device() is None:
            return jax.default_backend()
        return (self.device or default_device()).platform

    @contextmanager
    def active(self) -> Generator[None]:
        """New arrays go to the device, whatever `jax.set_mesh` has said."""
        refuse_after_fork()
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
            return jax.tree.map(partial(move, target=NamedSharding(self.mesh, WHOLE)), tree)
        if self.device is None:
            return device_put(tree)
        # `jit` heeds a sharding, and ignores a bare device.
        return device_put(tree, make_single_device_sharding(self.device), may_alias=True)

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
