"""Operations on float vectors that Numba compiles to SIMD registers.

LLVM does not keep an array's running sum in registers by itself, since stores might alias loads.
A vector's length is a compile-time constant. Nothing here checks bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its stubs count the typing context as an argument
_FASTMATH_FLAGS = ("reassoc", "contract")


class Vector(types.Type):
    def __init__(self, length: int) -> None:
        self.length = length
        self.llvm = ir.VectorType(ir.FloatType(), length)
        super().__init__(f"Vector({length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _get_address(context: Any, builder: Any, array_type: Any, array: Any, start: Any, vector_type: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), vector_type.as_pointer())


@intrinsic(prefer_literal=True)
def create_zeros(_: Any, length: Any) -> Any:
    vector = Vector(length.literal_value)
    return vector(length), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, start: Any, length: Any) -> Any:
    """`array[start : start + length]` of a flat array of float32, or of int16 that holds bfloat16."""
    vector = Vector(length.literal_value)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        halves, words = (ir.VectorType(ir.IntType(bits), vector.length) for bits in (16, 32))
        stored = vector.llvm if array.dtype == types.float32 else halves
        loaded = builder.load(_get_address(context, builder, array, args[0], args[1], stored), align=2)
        if stored is halves:  # a bfloat16 is the upper half of a float32
            loaded = builder.shl(builder.zext(loaded, words), ir.Constant(words, [16] * vector.length))
        return builder.bitcast(loaded, vector.llvm)

    return vector(array, types.intp, length), emit_code


@intrinsic
def store_vector(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_address(context, builder, array, args[0], args[1], vector.llvm), align=4)

    return types.void(array, types.intp, vector), emit_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), vector.llvm])
        name = f"llvm.vector.reduce.fadd.v{vector.length}f32"
        reduce = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(reduce, [ir.FloatType()(0), args[0]], fastmath=_FASTMATH_FLAGS)

    return types.float32(vector), emit_code


def _define_operator(operation: Any, instruction: str) -> None:
    """Defines `vector <operation> vector` and `vector <operation> number`."""

    @intrinsic
    def apply_operator(_: Any, left: Any, right: Any) -> Any:
        def emit_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
            operand = args[1]
            if right != left:
                first = builder.insert_element(ir.Constant(left.llvm, None), operand, ir.IntType(32)(0))
                lanes = ir.Constant(ir.VectorType(ir.IntType(32), left.length), None)
                operand = builder.shuffle_vector(first, first, lanes)
            return getattr(builder, instruction)(args[0], operand, flags=_FASTMATH_FLAGS)

        return left(left, right if right == left else types.float32), emit_code

    @overload(operation)
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda left, right: apply_operator(left, right)) if isinstance(left, Vector) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
