"""A user's function, traced once, as a pytree that compiled code can be cached on.

Caching on the function's identity would train the wrong loss once a global that it reads has
changed, and would recompile for an equal function defined anew. So every fit traces it again.
Copies of the arrays that it closes over become leaves, and what it computes becomes the static key.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.core
import numpy as np
from jax._src import config
from jax.experimental import checkify
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.tree_util import register_dataclass
from jaxtyping import PyTree

from jaxboost.runtime.arrays import AnyArray, static
from jaxboost.runtime.closures import refresh

_JAX = str(Path(jax.__file__).parent / "_src")
_WRAPPERS = "custom_derivatives.py", "solves.py"  # the rules in these files call the user's
_REMEMBERED = 256
_DERIVED: dict[tuple, "Program | None"] = {}

Visit = Callable[[JaxprEqn, list[Any], Any], Any]
Variables = set[Var]


@dataclass(frozen=True)
class Program:
    """It is `keepable` on disk if it holds no array, and its digest means the same everywhere."""

    digest: bytes
    jaxpr: ClosedJaxpr = field(compare=False, repr=False)
    results: PyTree[jax.ShapeDtypeStruct] = field(compare=False, repr=False)
    keepable: bool = field(default=False, compare=False)
    callees: tuple[Any, ...] = field(default=(), repr=False)  # code that a jaxpr only names

    def input_shapes(self) -> list[list[jax.ShapeDtypeStruct]]:
        """Those of the constants, and those of the arguments' leaves."""
        inputs: Any = self.jaxpr.constvars, self.jaxpr.invars
        return [[jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in own] for own in inputs]


@register_dataclass
@dataclass(frozen=True)
class Traced:
    """Callable with arguments of the shapes that it was traced on."""

    constants: list[AnyArray]
    program: Program = static()

    def __call__(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.program.results), results)

    def largest_array(self) -> tuple[int, ...]:
        """The shape of the largest array that any step makes."""
        made = (v.aval for equation in equations(self.program.jaxpr) for v in equation.outvars)
        return max((getattr(aval, "shape", ()) for aval in made), key=math.prod, default=())

    def depends_on_first_argument(self) -> bool:
        jaxpr = self.program.jaxpr
        reached = {id(jaxpr.invars[0])}
        for equation in jaxpr.eqns:
            if any(id(variable) in reached for variable in equation.invars):
                reached.update(map(id, equation.outvars))
        return any(id(variable) in reached for variable in jaxpr.outvars)

    def uses(self, *primitives: str) -> bool:
        return any(step.primitive.name in primitives for step in equations(self.program.jaxpr))

    def check_indices(self, *args: Any) -> tuple[Any, Any]:
        """An error, whose `get()` is None unless an index was out of range; and the result."""
        return checkify.checkify(self, errors=checkify.index_checks)(*args)


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """`args` are pytrees of arrays or of their shapes."""
    refresh(fn)
    with config.check_static_indices(True):  # or `pred[2]` of two would quietly be `pred[1]`
        # A new lambda misses JAX's cache.
        jaxpr, results = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    jaxpr = _with_copies(jaxpr)
    return _keyed(jaxpr, list(jaxpr.consts), jax.tree.structure(args), results)


def _keyed(jaxpr: Any, constants: list[Any], arguments: Any, results: Any) -> Traced:
    jaxpr = jaxpr.replace(consts=[None] * len(constants))  # so that a key keeps no array alive
    text = f"{jaxpr}{arguments}{jax.tree.structure(results)}"
    keepable = " at 0x" not in text and not any(map(_hides_code, equations(jaxpr)))
    callees = tuple(dict.fromkeys(chain(*map(_callees, equations(jaxpr)))))
    program = Program(hashlib.sha256(text.encode()).digest(), jaxpr, results, keepable, callees)
    return Traced(constants, _with_values(program, list(_values(jaxpr))))


def _callees(equation: JaxprEqn) -> list[Any]:
    """Its primitive, and any Python function that it calls at run time. Names can coincide."""
    calls_back = "callback" in equation.primitive.name
    return [equation.primitive, *filter(callable, equation.params.values() if calls_back else ())]


def _with_copies(jaxpr: Any) -> Any:
    """A jaxpr shares the memory of the user's NumPy arrays, which may be edited later."""

    def copy(part: Any) -> Any:
        if isinstance(part, Literal):
            return Literal(copy(part.val), part.aval)
        if type(part) is tuple:
            return tuple(map(copy, part))
        if hasattr(part, "eqns") and _may_share_memory(part):
            return _with_copies(part)
        return part.copy() if isinstance(part, np.ndarray) else part

    def copy_equation(e: JaxprEqn) -> JaxprEqn:
        params = {name: copy(value) for name, value in e.params.items()}
        return e.replace(invars=list(map(copy, e.invars)), params=params)

    eqns, outvars = list(map(copy_equation, jaxpr.eqns)), list(map(copy, jaxpr.outvars))
    return jaxpr.replace(eqns=eqns, outvars=outvars, consts=list(map(copy, jaxpr.consts)))


def _may_share_memory(jaxpr: Any) -> bool:
    """JAX's own inner jaxprs are left as they are, as it caches their derivatives by identity."""
    inner = chain(*map(_inner_jaxprs, jaxpr.eqns))
    users = _JAX not in (jaxpr.debug_info.func_src_info or "")
    return users or bool(jaxpr.consts) or any(map(_may_share_memory, inner))


def with_numbers_as_constants(fn: Traced) -> Traced:
    """The floats that are written in `fn` become leaves, so that new ones compile nothing.

    Whole exponents stay in the program, where XLA turns them into products.
    """
    jaxpr, variables, numbers = fn.program.jaxpr, [], []

    def lift(atom: Any, is_exponent: bool) -> Any:
        if not isinstance(atom, Literal) or not jax.dtypes.issubdtype(atom.aval.dtype, np.floating):
            return atom
        if is_exponent and float(atom.val).is_integer():
            return atom
        variables.append(Var(atom.aval))
        with np.errstate(over="ignore"):
            numbers.append(np.asarray(atom.val, atom.aval.dtype))
        return variables[-1]

    def lift_inputs(e: JaxprEqn) -> JaxprEqn:
        exponent = 1 if e.primitive.name == "pow" else None
        return e.replace(invars=[lift(atom, i == exponent) for i, atom in enumerate(e.invars)])

    eqns = list(map(lift_inputs, jaxpr.eqns))
    constants = [*fn.constants, *numbers]
    jaxpr = jaxpr.replace(constvars=[*jaxpr.constvars, *variables], eqns=eqns, consts=constants)
    return _keyed(jaxpr, constants, None, fn.program.results)


def with_key_of(derive: Callable[..., Traced | None], fn: Traced, *args: Any) -> Traced | None:
    """Add `derive(fn, *args)` to the key, as a jaxpr does not show its custom derivative rules.

    That takes half as long as a small fit, so it is remembered if the rules are all JAX's own.
    """
    rules = _custom_rules(fn.program.jaxpr)
    key = derive, fn.program.digest, fn.program.callees, *rules
    program = _DERIVED.get(key) or _combined(fn, derive(fn, *args))
    if all(rules):
        if len(_DERIVED) >= _REMEMBERED:
            _DERIVED.clear()
        _DERIVED[key] = program
    if program is None:
        return None
    return Traced(fn.constants, replace(program, jaxpr=fn.program.jaxpr))


def _combined(fn: Traced, other: Traced | None) -> Program | None:
    if other is None:
        return None
    keepable = fn.program.keepable and other.program.keepable
    both = replace(fn.program, digest=fn.program.digest + other.program.digest, keepable=keepable)
    both = replace(both, callees=fn.program.callees + other.program.callees)
    return _with_values(both, [c for c in other.constants if not isinstance(c, jax.core.Tracer)])


def _with_values(program: Program, values: list[Any]) -> Program:
    """Add values that are compiled into the program to its digest."""
    digest = hashlib.sha256(b"".join([program.digest, *map(to_bytes, values)])).digest()
    keepable = program.keepable and all(np.size(value) <= 1 for value in values)
    return replace(program, digest=digest, keepable=keepable)


def _custom_rules(jaxpr: Any) -> list[str | None]:
    """Where in JAX each custom derivative rule is written, or None if it may be the user's."""
    rules = []
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if ("custom" in name and name != "custom_vmap_call") or _hides_code(equation):
            rule = equation.params.get("jvp_jaxpr_fun")
            place = rule.debug_info.func_src_info if rule else ""
            own = _JAX in place and not any(file in place for file in _WRAPPERS)
            rules.append(place if own else None)
    return rules


def _hides_code(equation: Any) -> bool:
    """Whether it may run code of the user's that no jaxpr shows, as `lax.custom_root` does."""
    if equation.primitive.name != "call_hi_primitive":
        return False
    return not type(equation.params["_prim"]).__module__.startswith("jax._src.numpy")


def equations(jaxpr: ClosedJaxpr, seen: set[int] | None = None) -> Iterator[JaxprEqn]:
    """Those of inner jaxprs too, each of which is visited once."""
    seen = set() if seen is None else seen
    for equation in jaxpr.eqns:
        yield equation
        for inner in _inner_jaxprs(equation):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from equations(inner, seen)


def to_bytes(value: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    values = (value if isinstance(value, tuple) else [value] for value in equation.params.values())
    return [value for value in chain(*values) if hasattr(value, "eqns")]


def _values(jaxpr: Any) -> Iterator[Any]:
    """What a printed jaxpr rounds or leaves out: literals, and inner jaxprs' constants."""
    for variable in [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]:
        if isinstance(variable, Literal):
            yield variable.val
    for equation in jaxpr.eqns:
        for inner in _inner_jaxprs(equation):
            yield from getattr(inner, "consts", ())
            yield from _values(inner)


def interpret(jaxpr: Any, arguments: Any, visit: Visit = lambda *seen: seen[-1]) -> list[Any]:
    """Jitted calls are opened up. `visit(equation, inputs, result)` gives the result to use."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name == "jit":
            results = interpret(equation.params["jaxpr"], inputs, visit)
        else:
            results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
            results = [visit(equation, inputs, result) for result in results]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
