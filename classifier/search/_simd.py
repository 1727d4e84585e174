"""A 32-lane SIMD vector type for numba, with one lane for each threshold of a split.

LLVM maps it to the processor's vector registers. No operation is reordered or fused, so results are
bit-identical on every machine.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 32
_INT32 = ir.IntType(32)
# Retyped, because numba supplies the first argument and callers pass only the others.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


class SimdVector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, models: Any, vector: SimdVector) -> None:
        element = models.lookup(vector.dtype).get_value_type()
        super().__init__(models, vector, ir.VectorType(element, LANE_COUNT))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANE_COUNT)(None), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANE_COUNT)(None))


def _emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _emit_address(context: Any, builder: Any, array: Any, data: Any, index: Any) -> Any:
    first = builder.gep(context.make_array(array)(context, builder, data).data, [index])
    return builder.bitcast(first, context.get_value_type(SimdVector(array.dtype)).as_pointer())


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load 32 values of the contiguous `array`, from the flat `index`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, array, *values), align=1)

    return SimdVector(array.dtype)(array, types.intp), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in the contiguous `array`, from the flat `index`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _emit_address(context, builder, array, *values[:2]), align=1)

    return types.void(array, types.intp, SimdVector(array.dtype)), generate_code


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    signature = SimdVector(value)(value)
    return signature, lambda _, builder, __, values: _emit_broadcast(builder, values[0])


@intrinsic
def count_bits(_: Any, words: Any) -> Any:
    """Return the population count of a scalar, or of each lane."""
    suffix = f"v{LANE_COUNT}i32" if isinstance(words, SimdVector) else f"i{words.bitwidth}"

    def generate_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _emit_call(builder, f"llvm.ctpop.{suffix}", values[0].type, values[0])

    return words(words), generate_code


@intrinsic
def convert_to_float(_: Any, counts: Any) -> Any:
    """Convert integers below 2**31 to float32."""
    floats = ir.VectorType(ir.FloatType(), LANE_COUNT)
    signature = SimdVector(types.float32)(counts)
    return signature, lambda _, builder, __, values: builder.sitofp(values[0], floats)


@intrinsic
def select_lanes(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select lane by lane, as `numpy.where` does."""
    signature = if_true(condition, if_true, if_false)
    return signature, lambda _, builder, __, values: builder.select(*values)


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return the scalar in lane `index` of `vector`."""
    signature = vector.dtype(vector, index)
    return signature, lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def find_maximum(_: Any, floats: Any) -> Any:
    """Return the maximum of non-negative `floats`, and the first lane that has it."""
    result = types.Tuple([types.float32, types.uint32])

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.VectorType(_INT32, LANE_COUNT))  # Same ordering.
        maximum = _emit_call(builder, f"llvm.vector.reduce.smax.v{LANE_COUNT}i32", _INT32, bits)
        maximum_lanes = builder.bitcast(
            builder.icmp_signed("==", bits, _emit_broadcast(builder, maximum)), _INT32
        )
        first = builder.cttz(maximum_lanes, ir.IntType(1)(1))
        return context.make_tuple(
            builder, result, [builder.bitcast(maximum, ir.FloatType()), first]
        )

    return result(floats), generate_code


def _register_operator(
    operation: Callable[..., Any], integer_instruction: str, float_instruction: str = ""
) -> None:
    """Implement `operation` by LLVM instructions. `integer_instruction` may be `==` or `>`."""
    is_comparison = integer_instruction in ("==", ">")

    @type_callable(operation)
    def create_typer(_: Any) -> Any:
        def infer_type(a: Any, b: Any) -> Any:
            if isinstance(a, SimdVector) and a == b:
                return SimdVector(types.boolean) if is_comparison else a
            return None

        return infer_type

    @lower_builtin(operation, SimdVector, SimdVector)
    def generate_code(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        if is_comparison:
            return builder.icmp_unsigned(integer_instruction, *values)
        is_float = signature.return_type.dtype == types.float32
        return getattr(builder, float_instruction if is_float else integer_instruction)(*values)


_register_operator(operator.add, "add", "fadd")
_register_operator(operator.sub, "sub", "fsub")
_register_operator(operator.mul, "mul", "fmul")
_register_operator(operator.truediv, "udiv", "fdiv")
_register_operator(operator.and_, "and_")
_register_operator(operator.eq, "==")
_register_operator(operator.gt, ">")
