"""The model file: a NumPy `.npz` archive of plain arrays, one of them JSON text. It has no code."""

import json
import os
from typing import Any, BinaryIO
from zipfile import ZIP_STORED, ZipFile

import jax
import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.losses.links import LINKS, link_name
from jaxboost.model.spec import Linear, Spec, UnsavedLink
from jaxboost.model.validation import checked_trees, validate
from jaxboost.runtime.arrays import is_traced, read_only, require
from jaxboost.runtime.files import replacing
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest, Nodes

FORMAT, VERSION = "jaxboost", 1
# The file's names for the arrays of `Nodes`, and then for the rest of a `Forest`.
_FOREST = (
    *("left", "feature", "threshold", "missing_left", "level_set", "value", "gain", "cover"),
    *("root", "size", "output", "level_sets"),
)
_PYTREES = "history", "loss_params", "settings"


class _NewerFormatError(ValueError):
    pass


def save(path: str | os.PathLike[str], model: dict[str, Any]) -> None:
    """`model` has the fields of a `Model`."""
    if is_traced((model["forest"], model["linear"])) or model["forest"].root.ndim != 1:
        raise ValueError("Save one model at a time, outside jax.jit, jax.vmap and jax.grad.")
    forest = checked_trees(model["forest"], model["spec"])
    model = model | {"forest": forest, "best_iteration": int(model["best_iteration"])}
    try:  # or a file that cannot be loaded would replace one that can
        validate(**model)
    except ValueError as error:
        raise ValueError(f"This model cannot be saved: {error}.") from None
    with replacing(path) as file:
        write(file, model)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Model`, validated."""
    with open(path, "rb") as file:
        try:
            model = read(file, None)
            validate(**model)
        except _NewerFormatError as error:
            raise ValueError(f"{os.fspath(path)!r}: {error}") from None
        except Exception as error:  # a damaged archive can fail in any of a dozen ways
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{os.fspath(path)!r} is not a whole jaxboost model file: {reason}."
            ) from error
    return model


def write(file: BinaryIO, model: dict[str, Any]) -> None:
    """The arrays as they are, so a pickle can also hold padded trees or a batch of models."""
    forest, spec, linear, extra = model["forest"], model["spec"], model["linear"], []
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "schema": spec.schema.to_json(),
        "link": _write_link(spec.link),
        "n_outputs": spec.n_outputs,
        "offset": spec.offset,
        "needs_margin": spec.needs_margin,
        "trees_per_round": spec.trees_per_round,
        "linear_rounds": None if linear is None else linear.n_rounds,
        "best_iteration": np.asarray(model["best_iteration"]).tolist(),
        **{name: _write_tree(model[name], extra) for name in _PYTREES},
        "choices": dict(spec.choices),
    }
    arrays = dict(zip(_FOREST, (*forest.nodes, *forest[1:]), strict=True))
    arrays["intercept"] = model["intercept"]
    arrays |= {f"array_{i}": array for i, array in enumerate(extra)}
    if linear is not None:
        arrays |= {"coef": linear.coef, "centre": linear.centre}
    arrays["metadata"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    np.savez(file, allow_pickle=False, **{name: np.asarray(a) for name, a in arrays.items()})


def read(file: BinaryIO, link: Any) -> dict[str, Any]:
    """The inverse of `write`. The result has yet to be validated."""
    arrays = _read_arrays(file)
    metadata = json.loads(arrays["metadata"].tobytes())
    require(metadata["format"] == FORMAT, "it is of another format")
    if not metadata["version"] <= VERSION:
        raise _NewerFormatError(
            f"The model has format version {metadata['version']}, and this jaxboost reads up to "
            f"{VERSION}. Upgrade jaxboost."
        )
    spec = Spec(
        schema=Schema.from_json(metadata["schema"]),
        link=_read_link(metadata["link"]) if link is None else link,
        n_outputs=metadata["n_outputs"],
        offset=tuple(map(float, metadata["offset"])),
        needs_margin=bool(metadata["needs_margin"]),
        trees_per_round=metadata["trees_per_round"],
        choices=tuple((name, str(value)) for name, value in metadata["choices"].items()),
    )
    require(arrays["threshold"].dtype == np.float64, "its array 'threshold' has the wrong type")
    *nodes, root, size, output, sets = (arrays[name] for name in _FOREST)
    nodes = Nodes._make(nodes)._replace(threshold=Wide.of(arrays["threshold"]))
    rounds, best = metadata["linear_rounds"], metadata["best_iteration"]
    history, loss_params, settings = (_read_tree(metadata[name], arrays) for name in _PYTREES)
    return {
        "forest": Forest(nodes, root, size, output, sets),
        "intercept": arrays["intercept"],
        "best_iteration": np.array(best, np.int32) if isinstance(best, list) else best,
        "history": history,
        "loss_params": loss_params,
        "spec": spec,
        "linear": None if rounds is None else Linear(arrays["coef"], arrays["centre"], rounds),
        "settings": dict(settings),
    }


def _read_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """Arrays are views of the bytes that are there, so no declared size is ever allocated."""
    arrays = {}
    with ZipFile(file) as archive:
        entries = archive.infolist()
        stored = [(e.compress_type, e.compress_size) == (ZIP_STORED, e.file_size) for e in entries]
        require(stored, "it is compressed")
        declared = sum(entry.file_size for entry in entries)
        require(declared <= file.seek(0, os.SEEK_END), "it overstates its size")
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as member:
                require(np.lib.format.read_magic(member) == (1, 0), f"{name} has an unknown header")
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                require(dtype.kind in "biuf", f"{name} does not hold numbers")
                array = np.frombuffer(member.read(), dtype)
            array = array.reshape(shape, order="F" if by_column else "C")
            arrays[name] = read_only(array.astype(dtype.newbyteorder("="), order="C"))
    return arrays


def _write_link(link: Any) -> dict[str, str] | None:
    if link is None:
        return None
    if name := link_name(link):
        return {"built_in": name}
    name = link.name if isinstance(link, UnsavedLink) else getattr(link, "__name__", "a function")
    return {"custom": name}


def _read_link(stored: dict[str, str] | None) -> Any:
    if stored is None:
        return None
    return LINKS[stored["built_in"]] if "built_in" in stored else UnsavedLink(str(stored["custom"]))


def _write_tree(tree: Any, arrays: list[Any]) -> Any:
    """Describe nested dicts, lists and tuples, and append their leaves to `arrays`."""
    if tree is None:
        return None
    if isinstance(tree, dict) and all(isinstance(key, str | int) for key in tree):
        return {"dict": [[key, _write_tree(value, arrays)] for key, value in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_write_tree(value, arrays) for value in tree]}
    if not jax.tree_util.all_leaves([tree]):
        raise ValueError(
            f"loss_params holds a {type(tree).__name__}, and a file cannot hold its class. "
            "Use dicts, lists and tuples of arrays."
        )
    arrays.append(tree)
    return len(arrays) - 1


def _read_tree(stored: Any, arrays: dict[str, np.ndarray]) -> Any:
    if stored is None or isinstance(stored, int):
        return None if stored is None else arrays[f"array_{stored}"]
    ((kind, items),) = stored.items()
    if kind == "dict":
        return {key: _read_tree(value, arrays) for key, value in items}
    return {"list": list, "tuple": tuple}[kind](_read_tree(value, arrays) for value in items)
