"""Scoring many rows: each split near the top of a tree is put to a block of rows at once.

That asks far more questions than following each row's own path, but they are comparisons of bytes,
dozens to an instruction, with no branch and no scattered load. Rows that are not in a leaf after
those splits walk the rest of the way.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.data.matrix import Matrix
from jaxboost.kernels.cpu.sweep_plan import Plan
from jaxboost.kernels.cpu.traversal import add_leaves, clear, descend
from jaxboost.kernels.forest import Forest
from jaxboost.native import U, entry, inline, intrinsic

BLOCK = 256
_FEW_EDGES = 32  # up to here, comparing with them all in vectors beats a search

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES, _WORDS = ir.VectorType(ir.IntType(8), BLOCK), ir.VectorType(_I32, BLOCK // 4)


@intrinsic
def _run_tests(_: Any, tests: Any, lanes: Any, places: Any) -> Any:
    """Write each row's place after these tests. LLVM cuts the vectors to suit the CPU."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tests, lanes, places = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args, args, strict=True)
        )

        def repeat(word: Any) -> Any:
            first = builder.insert_element(_WORDS(None), word, _I32(0))
            return builder.bitcast(builder.shuffle_vector(first, first, _WORDS(None)), _BYTES)

        place = cgutils.alloca_once(builder, _BYTES)
        builder.store(_BYTES(None), place)
        with cgutils.for_range(builder, builder.extract_value(tests.shape, 0)) as loop:
            test = builder.gep(tests.data, [builder.mul(loop.index, _I64(4))])
            lane, mask, limit, own = (builder.load(builder.gep(test, [_I64(i)])) for i in range(4))
            first = builder.bitcast(lanes.data, _BYTES.as_pointer())
            codes = builder.load(builder.gep(first, [builder.zext(lane, _I64)]), align=1)
            right = builder.icmp_unsigned(">", builder.and_(codes, repeat(mask)), repeat(limit))
            old = builder.load(place)
            moves = builder.and_(right, builder.icmp_unsigned("==", old, repeat(own)))
            new = builder.mul(
                builder.add(builder.trunc(loop.index, _I32), _I32(1)), _I32(0x01010101)
            )
            builder.store(builder.select(moves, repeat(new), old), place)
        out = builder.bitcast(places.data, _BYTES.as_pointer())
        builder.store(builder.load(place), out, align=1)

    return types.void(tests, lanes, places), emit


@inline
def _child(edges: Any, at: Any, value: float) -> Any:
    """A step of a search, as arithmetic: LLVM would turn a choice into a branch, and miss it."""
    return at + at + U(edges[at] < value)


@inline
def _children(edges: Any, at: tuple, values: Any, i: int) -> tuple:
    return (
        _child(edges, at[0], values[U(i)]),
        _child(edges, at[1], values[U(i + 1)]),
        _child(edges, at[2], values[U(i + 2)]),
        _child(edges, at[3], values[U(i + 3)]),
    )


@inline
def _rank_all(edges: Any, values: Any, ranks: Any) -> None:
    """Count the edges below each value. Eight searches go in step, so that their loads overlap."""
    size = U(len(edges))
    if size <= _FEW_EDGES:
        clear(ranks)
        for j in range(1, len(edges)):
            edge = edges[j]
            if edge < np.inf:
                for i in range(BLOCK):
                    ranks[U(i)] += edge < values[U(i)]
        return
    for i in range(0, BLOCK, 8):
        reached = U(1)
        low = high = (reached, reached, reached, reached)
        while reached < size:
            reached += reached
            low, high = _children(edges, low, values, i), _children(edges, high, values, i + 4)
        for j in range(4):
            ranks[U(i + j)], ranks[U(i + 4 + j)] = low[j] - size, high[j] - size


@inline
def _code(rank: Any, value: float, base: Any, missing: Any) -> Any:
    clipped = min(max(np.int32(rank - base), np.int32(0)), np.int32(255))
    return np.uint8(clipped) if value == value else missing


@inline
def _encode_column(plan: Plan, column: int, values: Any, ranks: Any, lanes: Any) -> None:
    own = range(plan.first_lane[column], plan.first_lane[column + 1])
    if column + 1 < len(plan.first_edge):
        _rank_all(plan.edges[plan.first_edge[column] : plan.first_edge[column + 1]], values, ranks)
        for lane in own:
            codes, base, missing = lanes[lane], plan.base[lane], plan.missing[lane]
            for i in range(BLOCK):
                codes[U(i)] = _code(ranks[U(i)], values[U(i)], base, missing)
        return
    other = plan.answers.shape[1] - 1
    for i in range(len(ranks)):
        ranks[U(i)] = values[U(i)] if 0 <= values[U(i)] < other else other
    for lane in own:
        codes, answers = lanes[lane], plan.answers[lane - len(plan.base)]
        for i in range(len(codes)):
            codes[U(i)] = answers[np.uint32(ranks[U(i)])]


@inline
def _encode_entry(plan: Plan, column: int, value: float, row: int, lanes: Any) -> None:
    edges = plan.edges[plan.first_edge[column] : plan.first_edge[column + 1]]
    at = U(1)
    while at < U(len(edges)):
        at = _child(edges, at, value)
    rank = np.int32(np.int64(at) - len(edges))
    for lane in range(plan.first_lane[column], plan.first_lane[column + 1]):
        lanes[U(lane), U(row)] = _code(rank, value, plan.base[U(lane)], plan.missing[U(lane)])


@inline
def _encode_sparse(
    plan: Plan, column_of: Any, matrix: Matrix, first: int, rows: int, lanes: Any
) -> None:
    """The last byte of each lane is that of a row that stores nothing, and no real row has it."""
    for lane in range(len(lanes)):
        codes, absent = lanes[lane], lanes[lane, BLOCK - 1]
        for i in range(BLOCK):
            codes[U(i)] = absent
    for i in range(rows):
        for at in range(matrix.row_start[first + i], matrix.row_start[first + i + 1]):
            column = column_of[U(min(matrix.columns[U(at)], len(column_of) - 1))]
            if column:
                _encode_entry(plan, column - 1, np.float64(matrix.values[0, U(at)]), i, lanes)


@entry
def sweep(
    plan: Plan,
    column_of: Any,
    forest: Forest,
    matrix: Matrix,
    n_trees: int,
    begin: int,
    end: int,
    lanes: Any,
    scores: Any,
) -> None:
    """Write `scores` `(outputs, rows)`, exactly as `walk` does.

    `lanes` is scratch of shape `(lanes, BLOCK)`. For a sparse matrix, which can have no categorical
    column, `column_of` is one more than each feature's column, or zero, and ends in a zero.
    """
    sparse, value = len(matrix.row_start) > 0, forest.nodes.value
    values, totals = np.zeros(BLOCK), np.empty((BLOCK, len(scores)))
    ranks, places = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.uint8)
    nodes, waiting = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.int32)
    for column in range(len(plan.feature) if sparse else 0):
        _encode_entry(plan, column, np.float64(matrix.absent), BLOCK - 1, lanes)
    for first in range(begin, end, BLOCK - sparse):
        rows = min(BLOCK - sparse, end - first)
        if sparse:
            _encode_sparse(plan, column_of, matrix, first, rows, lanes)
        for column in range(0 if sparse else len(plan.feature)):
            feature = plan.feature[column]
            for i in range(rows):
                values[U(i)] = matrix.values[U(first + i), U(feature)]
            _encode_column(plan, column, values, ranks, lanes)
        clear(totals)
        for tree in range(n_trees):
            start, stop = plan.first_test[tree], plan.first_test[tree + 1]
            _run_tests(plan.tests[start:stop], lanes, places)
            exits, deep = plan.exits[start + tree :], forest.size[tree] > 2 * (stop - start) + 1
            if not deep and value.shape[1] == 1:  # most trees, so it has a loop of its own
                own, total = value[forest.root[tree] :], totals[:, forest.output[tree]]
                for i in range(rows):
                    total[U(i)] += own[exits[places[U(i)]], 0]
                continue
            for i in range(rows):
                nodes[U(i)] = exits[places[U(i)]]
            if deep:
                descend(forest, tree, matrix, first, nodes[:rows], waiting)
            add_leaves(forest, tree, nodes[:rows], totals)
        for k in range(len(scores)):
            for i in range(rows):
                scores[U(k), U(first + i)] = totals[U(i), U(k)]
