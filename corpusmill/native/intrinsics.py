"""Machine operations that Numba has no spelling for, written as portable LLVM.

Those that touch memory take a contiguous array and an index in elements, and check their bounds
under NUMBA_BOUNDSCHECK=1 as plain indexing does.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic

LANES = 64
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, *, size: int, of: Any) -> Any:
    """A pointer to a value of type `of`, `size` bytes long, at `array[index]`."""
    view = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        last = builder.add(index, _I64((size - 1) // (kind.dtype.bitwidth // 8)))
        for position in (index, last):
            cgutils.do_boundscheck(context, builder, position, view.nitems)
    return builder.bitcast(builder.gep(view.data, [index]), of.as_pointer())


def _byte_mask(operator: str) -> Callable[..., Any]:
    def typer(_: Any, data: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = ir.VectorType(_I8, LANES)
            block = builder.load(_address(context, builder, data, *args[:2], size=LANES, of=vector), align=1)
            first = builder.insert_element(vector(ir.Undefined), builder.trunc(args[2], _I8), _I32(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))
            return builder.bitcast(builder.icmp_unsigned(operator, block, spread), _I64)

        return types.int64(data, types.int64, types.int64), emit

    return intrinsic(typer)


# (data, index, value) -> a bit for each of the 64 bytes from data[index], lowest first.
bytes_equal = _byte_mask("==")
bytes_below = _byte_mask("<")


def _bit_count(emit_call: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def typer(_: Any, bits: Any) -> Any:
        return types.int64(types.int64), lambda context, builder, signature, args: emit_call(builder, args[0])

    return intrinsic(typer)


# (bits) -> the zeros below the lowest set bit, or 64; those above the highest; and the number of set bits.
trailing_zeros = _bit_count(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))
leading_zeros = _bit_count(lambda builder, bits: builder.ctlz(bits, ir.IntType(1)(0)))
count_ones = _bit_count(lambda builder, bits: builder.ctpop(bits))


@intrinsic
def load64(_: Any, array: Any, index: Any) -> Any:
    """The eight bytes from `array[index]` as a little-endian int64, at any alignment."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args, size=8, of=_I64), align=1)

    return types.int64(array, types.int64), emit


def _copy(size: int) -> Callable[..., Any]:
    def typer(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = ir.VectorType(_I8, size)
            block = builder.load(_address(context, builder, source, *args[2:], size=size, of=vector), align=1)
            builder.store(block, _address(context, builder, target, *args[:2], size=size, of=vector), align=1)
            return context.get_dummy_value()

        return types.none(target, types.int64, source, types.int64), emit

    return intrinsic(typer)


# (target, to, source, start): copy that many bytes from source[start] to target[to].
copy16 = _copy(16)
copy64 = _copy(64)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the processor's cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, *args, size=1, of=_I8)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.none(array, types.int64), emit


@intrinsic
def pick(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, never as a branch: for conditions that text makes random."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = builder.select(*args)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def store32(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the low four bytes of `value` at `array[index]`, little-endian and at any alignment."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, *args[:2], size=4, of=_I32)
        builder.store(builder.trunc(args[2], _I32), address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64), emit
