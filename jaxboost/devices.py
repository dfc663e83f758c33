"""Finding devices by name, and where an array lies."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

_DLPACK_CPU = 1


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
