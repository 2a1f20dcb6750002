"""A Numba type for 16 adjacent float32s, which LLVM maps to the processor's vector registers."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
PAGE = 1024
"""In floats. A loop that streams fetches this far ahead, as the processor stops at a page's end."""
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic(prefer_literal=True)
"""Its function is given the arguments' types, and returns a signature and a code generator."""
_INDEX = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, WIDTH))  # type: ignore[no-untyped-call]


_FLOATS, _FLAGS = _Lanes(types.float32), _Lanes(types.boolean)
_POINTER = types.CPointer(types.float32)


def _define(symbol: Any, result: _Lanes, operand: _Lanes, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: result if a == b == operand else None)
    lower_builtin(symbol, operand, operand)(lambda _, builder, __, args: emit(builder, *args))


# "contract" lets a product and a sum become one instruction.
_define(operator.add, _FLOATS, _FLOATS, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define(operator.iadd, _FLOATS, _FLOATS, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define(operator.sub, _FLOATS, _FLOATS, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define(operator.mul, _FLOATS, _FLOATS, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define(operator.truediv, _FLOATS, _FLOATS, lambda b, x, y: b.fdiv(x, y))
_define(operator.gt, _FLAGS, _FLOATS, lambda b, x, y: b.fcmp_ordered(">", x, y))
_define(operator.eq, _FLAGS, _FLOATS, lambda b, x, y: b.fcmp_ordered("==", x, y))
_define(operator.ne, _FLAGS, _FLOATS, lambda b, x, y: b.fcmp_unordered("!=", x, y))
_define(operator.or_, _FLAGS, _FLAGS, lambda b, x, y: b.or_(x, y))


def _repeated(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(empty, value, _INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INDEX, WIDTH)(None))


@intrinsic
def every(_: Any, value: Any) -> Any:
    """The same number in every lane."""
    return _FLOATS(types.float32), lambda _, builder, __, args: _repeated(builder, args[0])


@intrinsic
def where(_: Any, flags: Any, yes: Any, no: Any) -> Any:
    return _FLOATS(_FLAGS, _FLOATS, _FLOATS), lambda _, builder, __, args: builder.select(*args)


def _access(builder: Any, args: Any, whole: Callable[..., Any], part: Callable[..., Any]) -> None:
    """A masked access never touches what lies past its count, but is the slower one."""
    array, index, count = args[:3]
    vector = ir.VectorType(ir.FloatType(), WIDTH)
    address = builder.bitcast(builder.gep(array, [index]), vector.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH))) as (full, partial):
        with full:
            whole(address)
        with partial:
            lanes = ir.VectorType(_INDEX, WIDTH)(list(range(WIDTH)))
            limit = _repeated(builder, builder.trunc(count, _INDEX))
            part(address, builder.icmp_signed("<", lanes, limit))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _masked(builder: Any, verb: str, result: Any, *args: Any) -> Any:
    return _call(builder, f"llvm.masked.{verb}.v{WIDTH}f32.p0", result, *args)


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """`array[index : index + count]`, cut or filled up with zeros to the lanes' width."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.get_value_type(_FLOATS)
        slot = cgutils.alloca_once(builder, kind)
        _access(
            builder,
            args,
            lambda at: builder.store(builder.load(at, align=4, typ=kind), slot),
            lambda at, mask: builder.store(
                _masked(builder, "load", kind, at, _INDEX(4), mask, kind(None)), slot
            ),
        )
        return builder.load(slot)

    return _FLOATS(_POINTER, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, values: Any) -> Any:
    """Write the first `count` lanes, or all if there are fewer."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        _access(
            builder,
            args,
            lambda at: builder.store(args[3], at, align=4),
            lambda at, mask: _masked(builder, "store", ir.VoidType(), args[3], at, _INDEX(4), mask),
        )

    return types.none(_POINTER, types.intp, types.intp, _FLOATS), emit


@intrinsic
def total(_: Any, values: Any) -> Any:
    """The sum of the lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sums = args[0]
        for bit in (8, 4, 2, 1):
            partners = ir.VectorType(_INDEX, WIDTH)([j ^ bit for j in range(WIDTH)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(_FLOATS), emit


@intrinsic
def scratch(_: Any, like: Any, size: Any) -> Any:
    """Room on the stack for a constant number of what the pointer `like` points to."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size.literal_value)
        room.align = 64
        return room

    return like(like, size), emit


@intrinsic
def after(_: Any, array: Any, index: Any) -> Any:
    """`array[index:]`, for a pointer."""
    return array(array, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def fetch(_: Any, array: Any, index: Any) -> Any:
    """Start moving `array[index]` into the second cache. Any address is harmless."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        at = builder.gep(args[0], args[1:])
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), at, _INDEX(0), _INDEX(2), _INDEX(1))

    return types.none(_POINTER, types.intp), emit


@intrinsic
def bits(_: Any, flags: Any) -> Any:
    """The flags as a number, with the first lane's as its lowest bit."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(_FLAGS), emit


@intrinsic
def lowest(_: Any, number: Any) -> Any:
    """The place of its lowest bit that is set. It must have one."""
    return types.int64(types.int64), lambda _, b, __, args: b.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """In place, as many rows of lanes as there are lanes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        kind = context.get_value_type(_FLOATS)
        first = builder.bitcast(args[0], kind.as_pointer())
        places = [builder.gep(first, [_INDEX(i)]) for i in range(WIDTH)]
        rows = [builder.load(at, align=4, typ=kind) for at in places]
        for bit in (8, 4, 2, 1):  # Each pass swaps one bit of the row's index and the lane's.
            low = [j ^ bit | WIDTH if j & bit else j for j in range(WIDTH)]
            high = [j | WIDTH if j & bit else j ^ bit for j in range(WIDTH)]
            masks = [ir.VectorType(_INDEX, WIDTH)(mask) for mask in (low, high)]
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], masks[bool(i & bit)])
                for i in range(WIDTH)
            ]
        for row, at in zip(rows, places, strict=True):
            builder.store(row, at, align=4)

    return types.none(_POINTER), emit
