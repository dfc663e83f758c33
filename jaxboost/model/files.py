"""The model file: a NumPy `.npz` archive of plain arrays, one of them JSON text. It has no code."""

import json
import os
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import jax
import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.data.wide import Wide
from jaxboost.kernels.forest import Forest, Nodes
from jaxboost.losses.links import LINKS, link_name
from jaxboost.model.atomic import replacing
from jaxboost.model.linear import Linear
from jaxboost.model.spec import Spec, UnsavedLink
from jaxboost.model.validation import checked_trees, require, validate
from jaxboost.native import read_only
from jaxboost.pytrees import is_traced

FORMAT, VERSION = "jaxboost", 1


def write(
    path: str | os.PathLike[str],
    forest: Forest,
    intercept: Any,
    best_iteration: Any,
    history: dict[str, dict[str, Any]],
    loss_params: Any,
    spec: Spec,
    linear: Linear | None,
    settings: dict[str, Any],
    **_: Any,
) -> None:
    if is_traced((forest, linear)) or forest.root.ndim != 1:
        raise ValueError("Save one model at a time, outside jax.jit, jax.vmap and jax.grad.")
    forest, extra = checked_trees(forest, spec), []
    try:  # or a file that cannot be loaded would replace one that can
        validate(forest, intercept, int(best_iteration), history, spec, linear)
    except ValueError as error:
        raise ValueError(f"This model cannot be saved: {error}.") from None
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
        "best_iteration": int(best_iteration),
        "history": _write_tree(history, extra),
        "loss_params": _write_tree(loss_params, extra),
        "settings": _write_tree(settings, extra),
        "choices": dict(spec.choices),
    }
    arrays = {**forest.nodes._asdict(), **forest._asdict(), "intercept": intercept}
    arrays |= {f"array_{i}": array for i, array in enumerate(extra)}
    if linear is not None:
        arrays |= {"coef": linear.coef, "centre": linear.centre}
    arrays["metadata"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    del arrays["nodes"]

    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **{name: np.asarray(a) for name, a in arrays.items()})


def read(path: str | os.PathLike[str], link: Any) -> dict[str, Any]:
    """The fields of a `Model`, validated."""
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file)
            metadata = json.loads(arrays["metadata"].tobytes())
            require(metadata["format"] == FORMAT, "it is of another format")
            if metadata["version"] <= VERSION:
                return _read_model(arrays, metadata, link)
        except Exception as error:  # a damaged archive can fail in any of a dozen ways
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{os.fspath(path)!r} is not a whole jaxboost model file: {reason}."
            ) from error
    raise ValueError(
        f"{os.fspath(path)!r} has format version {metadata['version']}, and this jaxboost reads "
        f"up to {VERSION}. Upgrade jaxboost."
    )


def _read_arrays(file: Any) -> dict[str, np.ndarray]:
    """Arrays are views of the bytes that are there, so no declared size is ever allocated."""
    arrays = {}
    with ZipFile(file) as archive:
        entries = archive.infolist()
        stored = [(e.compress_type, e.compress_size) == (ZIP_STORED, e.file_size) for e in entries]
        require(stored, "it is compressed")
        declared = sum(entry.file_size for entry in entries)
        require(declared <= os.fstat(file.fileno()).st_size, "it overstates its size")
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as member:
                require(np.lib.format.read_magic(member) == (1, 0), f"{name} has an unknown header")
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                require(dtype.kind in "biuf", f"{name} does not hold numbers")
                array = np.frombuffer(member.read(), dtype).reshape(
                    shape, order="F" if by_column else "C"
                )
            arrays[name] = read_only(array.astype(dtype.newbyteorder("="), order="C"))
    return arrays


def _read_model(
    arrays: dict[str, np.ndarray], metadata: dict[str, Any], link: Any
) -> dict[str, Any]:
    spec = Spec(
        schema=Schema.from_json(metadata["schema"]),
        link=_read_link(metadata["link"]) if link is None else link,
        n_outputs=metadata["n_outputs"],
        offset=tuple(map(float, metadata["offset"])),
        needs_margin=bool(metadata["needs_margin"]),
        trees_per_round=metadata["trees_per_round"],
        choices=tuple((name, str(value)) for name, value in metadata["choices"].items()),
    )
    nodes = Nodes(*(arrays[name] for name in Nodes._fields))
    forest = Forest(nodes, *(arrays[name] for name in Forest._fields[1:]))
    history = _read_tree(metadata["history"], arrays)
    rounds = metadata["linear_rounds"]
    linear = None if rounds is None else Linear(arrays["coef"], arrays["centre"], rounds)
    validate(forest, arrays["intercept"], metadata["best_iteration"], history, spec, linear)
    return {
        "forest": forest._replace(nodes=nodes._replace(threshold=Wide.of(nodes.threshold))),
        "intercept": arrays["intercept"],
        "best_iteration": metadata["best_iteration"],
        "history": history,
        "loss_params": _read_tree(metadata["loss_params"], arrays),
        "settings": dict(_read_tree(metadata["settings"], arrays)),
        "spec": spec,
        "linear": linear,
    }


def _write_link(link: Any) -> dict[str, str] | None:
    if link is None:
        return None
    if name := link_name(link):
        return {"built_in": name}
    return {
        "custom": link.name
        if isinstance(link, UnsavedLink)
        else getattr(link, "__name__", "a function")
    }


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
