"""What Numba cannot express: operations on vectors, prefetching, and finding a bit."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from jaxboost.runtime.numba_jit import U, inline, intrinsic

FULL_BUNDLE = 256  # cells
# The most bundles in one pass. Each needs a register, unless all are full and of single words.
GROUP, FULL_GROUP = 8, 16
VECTOR = 16  # items
# Other processors imitate `part_vector` more slowly than a plain loop runs.
CAN_COMPRESS = bool(binding.get_host_cpu_features().get("avx512f"))

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()

SWEEP_BLOCK = 256
_ROW_BYTES = ir.VectorType(ir.IntType(8), SWEEP_BLOCK)
_ROW_WORDS = ir.VectorType(_I32, SWEEP_BLOCK // 4)


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(word), emit


@intrinsic
def flat(_: Any, array: Any) -> Any:
    """A contiguous array as one axis. Numba's `reshape` would call into its runtime."""
    kind = array.copy(ndim=1)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = context.make_array(array)(context, builder, args[0])
        view = context.make_array(kind)(context, builder)
        populate_array(view, whole.data, [whole.nitems], [whole.itemsize], whole.itemsize, None)
        return view._getvalue()

    return (kind(array), emit) if array.layout == "C" else None


def _on_arrays(emit: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic's code, from `emit(builder, *arguments)` in which arrays have their fields."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arguments = (
            context.make_array(kind)(context, builder, a) if isinstance(kind, types.Array) else a
            for kind, a in zip(signature.args, args, strict=True)
        )
        return emit(builder, *arguments)

    return generate


def _vector_at(builder: Any, array: Any, index: Any, size: int = VECTOR) -> Any:
    vector = ir.VectorType(array.data.type.pointee, size)
    return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())


def _count_true(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.ctpop(builder.bitcast(flags, ir.IntType(VECTOR))), _I64)


@intrinsic
def count_below(_: Any, values: Any, at: Any, limit: Any) -> Any:
    """How many of the `VECTOR` real or unsigned values from `at` on are below the limit."""

    def emit(builder: Any, array: Any, at: Any, limit: Any) -> Any:
        own = builder.load(_vector_at(builder, array, at), align=4)
        first = builder.insert_element(own, limit, _I32(0))
        limits = builder.shuffle_vector(first, first, ir.VectorType(_I32, VECTOR)(None))
        real = isinstance(values.dtype, types.Float)
        compare = builder.fcmp_ordered if real else builder.icmp_unsigned
        return _count_true(builder, compare("<", own, limits))

    return types.int64(values, types.int64, values.dtype), _on_arrays(emit)


@intrinsic
def add_pair(_: Any, sums: Any, at: Any, first: Any, second: Any) -> Any:
    """Add two reals to the float64 `sums[at]` and `sums[at + 1]`, as one vector."""

    def emit(builder: Any, sums: Any, at: Any, *values: Any) -> None:
        place = _vector_at(builder, sums, at, size=2)
        total, pair = builder.load(place, align=8), ir.VectorType(values[0].type, 2)(None)
        for index, value in enumerate(values):
            pair = builder.insert_element(pair, value, _I32(index))
        builder.store(builder.fadd(total, builder.fpext(pair, total.type)), place, align=8)

    return types.void(sums, types.int64, first, first), _on_arrays(emit)


@intrinsic
def opaque(_: Any, word: Any) -> Any:
    """The word itself. LLVM cannot see where it came from, and so cannot make a branch of it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", args, side_effect=False)

    return types.int64(types.int64), emit


@intrinsic
def part_vector(_: Any, rows: Any, right: Any, at: Any, out: Any, low: Any, high: Any) -> Any:
    """Copy the `VECTOR` rows from `at` on to `out`, and count those that go `right`.

    They go down from `high`, and the others up from `low`. A whole vector is written at each end.
    """

    def emit(builder: Any, rows: Any, right: Any, at: Any, out: Any, low: Any, high: Any) -> Any:
        own, sides = (builder.load(_vector_at(builder, a, at), align=4) for a in (rows, right))
        goes_right = builder.icmp_unsigned("!=", sides, sides.type(None))
        kind = ir.FunctionType(own.type, [own.type, goes_right.type, own.type])
        name = f"llvm.experimental.vector.compress.v{VECTOR}i32"
        compress = cgutils.get_or_insert_function(builder.module, kind, name)
        lefts, rights = (
            builder.call(compress, [own, chosen, own.type(ir.Undefined)])
            for chosen in (builder.not_(goes_right), goes_right)
        )
        rights = builder.shuffle_vector(rights, rights, own.type(list(reversed(range(VECTOR)))))
        builder.store(lefts, _vector_at(builder, out, low), align=4)
        builder.store(
            rights, _vector_at(builder, out, builder.sub(high, _I64(VECTOR - 1))), align=4
        )
        return _count_true(builder, goes_right)

    return types.int64(rows, right, types.int64, out, types.int64, types.int64), _on_arrays(emit)


def _prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    fn = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(fn, [builder.bitcast(pointer, _BYTES), _I32(0), _I32(3), _I32(1)])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]`. An index out of range does no harm."""

    def emit(builder: Any, array: Any, index: Any) -> None:
        _prefetch(builder, builder.gep(array.data, [index]))

    return types.void(array, types.int64), _on_arrays(emit)


@intrinsic
def add_rows(
    _: Any,
    cells: Any,
    starts: Any,
    codes: Any,
    stride: Any,
    rows: Any,
    ahead: Any,
    words: Any,
    width: Any,
    last: Any,
) -> Any:
    """For each row and each of the `len(starts)` bundles, add the row's words to its cell:

        cells[starts[bundle] + codes[row * stride + bundle]] += words[row]

    `cells` and `words` are flat arrays of vectors of `width` int64: 1, 2, 4 or 8. More than
    `GROUP` bundles must all be full. Meanwhile it fetches the codes of the rows `ahead`
    and, in the `last` pass over a block, their words.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        cells, starts, codes, stride, rows, ahead, words, width, last = arguments
        other = builder.select(last, *(builder.bitcast(a.data, _BYTES) for a in (words, codes)))
        other_stride = builder.select(
            last, builder.mul(width, words.itemsize), builder.mul(stride, codes.itemsize)
        )

        def load(pointer: Any, index: Any) -> Any:
            return builder.zext(builder.load(builder.gep(pointer, [index])), _I64)

        def emit_loop(n_bundles: int, lanes: int) -> None:
            cell = (ir.VectorType(_I64, lanes) if lanes > 1 else _I64).as_pointer()
            first, values = builder.bitcast(cells.data, cell), builder.bitcast(words.data, cell)
            bases = [builder.gep(first, [load(starts.data, _I64(c))]) for c in range(n_bundles)]
            if n_bundles > GROUP:
                bases = [builder.gep(bases[0], [_I64(c * FULL_BUNDLE)]) for c in range(n_bundles)]
            with cgutils.for_range(builder, rows.nitems) as loop:
                later = load(ahead.data, loop.index)
                end = builder.add(builder.mul(later, stride), _I64(n_bundles - 1))
                _prefetch(builder, builder.gep(codes.data, [end]))
                _prefetch(builder, builder.gep(other, [builder.mul(later, other_stride)]))
                row = load(rows.data, loop.index)
                value = builder.load(builder.gep(values, [row]), align=8)
                row_codes = builder.gep(codes.data, [builder.mul(row, stride)])
                for bundle, base in enumerate(bases):
                    target = builder.gep(base, [load(row_codes, _I64(bundle))])
                    total = builder.add(builder.load(target, align=8), value)
                    builder.store(total, target, align=8)

        for lanes in (1, 2, 4, 8):
            with builder.if_then(builder.icmp_signed("==", width, _I64(lanes))):
                for n_bundles in range(1, (GROUP if lanes > 1 else FULL_GROUP) + 1):
                    with builder.if_then(builder.icmp_signed("==", starts.nitems, _I64(n_bundles))):
                        emit_loop(n_bundles, lanes)

    arguments = cells, starts, codes, types.int64, rows, ahead, words, types.int64, types.boolean
    return types.void(*arguments), _on_arrays(emit)


@intrinsic
def run_tests(_: Any, tests: Any, lanes: Any, places: Any) -> Any:
    """Write each row's place after these tests. LLVM cuts the vectors to suit the CPU."""

    def emit(builder: Any, tests: Any, lanes: Any, places: Any) -> None:
        def repeat(word: Any) -> Any:
            first = builder.insert_element(_ROW_WORDS(None), word, _I32(0))
            words = builder.shuffle_vector(first, first, _ROW_WORDS(None))
            return builder.bitcast(words, _ROW_BYTES)

        place = cgutils.alloca_once(builder, _ROW_BYTES)
        builder.store(_ROW_BYTES(None), place)
        with cgutils.for_range(builder, builder.extract_value(tests.shape, 0)) as loop:
            test = builder.gep(tests.data, [builder.mul(loop.index, _I64(4))])
            lane, mask, limit, own = (builder.load(builder.gep(test, [_I64(i)])) for i in range(4))
            first = builder.bitcast(lanes.data, _ROW_BYTES.as_pointer())
            codes = builder.load(builder.gep(first, [builder.zext(lane, _I64)]), align=1)
            right = builder.icmp_unsigned(">", builder.and_(codes, repeat(mask)), repeat(limit))
            old = builder.load(place)
            moves = builder.and_(right, builder.icmp_unsigned("==", old, repeat(own)))
            number = builder.add(builder.trunc(loop.index, _I32), _I32(1))
            new = builder.mul(number, _I32(0x01010101))
            builder.store(builder.select(moves, repeat(new), old), place)
        out = builder.bitcast(places.data, _ROW_BYTES.as_pointer())
        builder.store(builder.load(place), out, align=1)

    return types.void(tests, lanes, places), _on_arrays(emit)


@inline
def clear(array: Any) -> None:
    """Zero a contiguous array. Numba's own assignment to a slice is several times slower."""
    cells = flat(array)
    for i in range(len(cells)):
        cells[U(i)] = 0
