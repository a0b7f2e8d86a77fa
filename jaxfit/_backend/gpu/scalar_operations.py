"""The C types, constants and templates for JAX's elementwise primitives, with XLA's semantics."""

import numpy as np

from jaxfit._backend.gpu.expressions import Expression, UnsupportedProgramError

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!="}
_ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_COMPLEX_FUNCTIONS = "exp expm1 log log1p sqrt rsqrt sin cos tan sinh cosh tanh"
_REAL_FUNCTIONS = """
    acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil erf erfc exp2 floor lgamma
    log2 cospi sinpi
"""


def _format_operators(operators: dict[str, str]) -> dict[str, str]:
    return {name: f"{{0}} {symbol} {{1}}" for name, symbol in operators.items()}


def _format_calls(names: str) -> dict[str, str]:
    return {name: f"{name}({{0}})" for name in names.split()}


_NUMERIC = _format_operators(_OPERATORS) | {
    "neg": "-{0}",
    "square": "{0} * {0}",
    "fmuladd": "{0} * {1} + {2}",
}
_ORDERED = _format_operators(_ORDERINGS) | {
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "clamp": "minimum(maximum({0}, {1}), {2})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
_INEXACT = _format_calls(_COMPLEX_FUNCTIONS) | {
    "div": "{0} / {1}",
    "pow": "pow({0}, {1})",
    "abs": "fabs({0})",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "logistic": "1 / (1 + exp(-{0}))",
}
_INTEGER = _format_operators(_BITWISE) | {
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "~{0}",
    "div": "divide_integers({0}, {1})",
    "rem": "compute_remainder({0}, {1})",
    "shift_left": "shift_left({0}, {1})",
    "shift_right_logical": "shift_right_logical({0}, {1})",
    "shift_right_arithmetic": "shift_right_arithmetic({0}, {1})",
    "population_count": "__popcll(extend_with_zeros({0}))",
    "clz": "__clzll(extend_with_zeros({0})) - (64 - 8 * sizeof({0}))",
}
_FLOAT = _format_calls(_REAL_FUNCTIONS) | {
    "rem": "fmod({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "atanpi": "atan({0}) / 3.141592653589793",
    "atan2": "atan2({0}, {1})",
    "nextafter": "nextafter({0}, {1})",
    "is_finite": "isfinite({0})",
    "digamma": "polygamma(0, {0})",
    "polygamma": "polygamma((int){0}, {1})",
    "complex": "make_complex({0}, {1})",
    "eq_to": "get_order_key({0}) == get_order_key({1})",
    "lt_to": "get_order_key({0}) < get_order_key({1})",
    "le_to": "get_order_key({0}) <= get_order_key({1})",
}
_COMPLEX = {"real": "{0}.real", "imag": "{0}.imag", "conj": "make_complex({0}.real, -{0}.imag)"}
# By the `dtype.kind` of the last operand.
TEMPLATES = {
    "b": _format_operators(_OPERATORS | _BITWISE) | _ORDERED | {"not": "!{0}"},
    "i": _NUMERIC | _ORDERED | _INTEGER,
    "u": _NUMERIC | _ORDERED | _INTEGER,
    "f": _NUMERIC | _ORDERED | _INEXACT | _FLOAT,
    "c": _NUMERIC | _INEXACT | _COMPLEX,
}


def get_c_type(dtype: np.dtype) -> str:
    if dtype.name not in _C_TYPES:
        raise UnsupportedProgramError(f"the dtype {dtype.name} has no kernel translation")
    return _C_TYPES[dtype.name]


def format_constant(value: np.generic) -> str:
    """C source for exactly this value, of exactly its type."""
    c_type = get_c_type(value.dtype)
    if isinstance(value, np.complexfloating):
        return f"make_complex({format_constant(value.real)}, {format_constant(value.imag)})"
    if not isinstance(value, np.floating):
        if value.dtype == np.int32 and value.item() >= 0:
            return str(value)
        return f"(({c_type}){int(value.item()) % 2**64}ULL)"
    if not np.isfinite(value):
        return f"cast_bits<{c_type}>({format_constant(value.view(f'u{value.itemsize}'))})"
    return f"({float(value)!r}{'f' if value.dtype == np.float32 else ''})"


def apply_primitive(name: str, dtype: np.dtype, *operands: Expression) -> Expression:
    """The elementwise primitive `name`, whose result has `dtype`."""
    operand_dtype = operands[-1].dtype
    if name not in TEMPLATES[operand_dtype.kind]:
        raise UnsupportedProgramError(f"`{name}` of {operand_dtype} has no kernel translation")
    return operands[0].graph.apply(dtype, TEMPLATES[operand_dtype.kind][name], *operands)


def convert_scalar(value: Expression, dtype: np.dtype) -> Expression:
    graph = value.graph
    if value.dtype == dtype:
        return value
    if dtype.kind == "b":
        return graph.compare(value, "!=", graph.get_constant(value.dtype, 0))
    if value.dtype.kind == "c" and dtype.kind != "c":
        return convert_scalar(apply_primitive("real", np.finfo(value.dtype).dtype, value), dtype)
    if value.dtype.kind == "f" and dtype.kind in "iu":  # XLA saturates, and maps NaN to zero
        low, high = (
            graph.get_constant(dtype, x) for x in (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return graph.apply(dtype, "convert_saturating({0}, {1}, {2})", value, low, high)
    return graph.apply(dtype, "{0}", value)


def raise_to_integer_power(base: Expression, exponent: int) -> Expression:
    """By repeated squaring."""
    one = base.graph.get_constant(base.dtype, 1)
    if exponent < 0:
        return apply_primitive("div", base.dtype, one, raise_to_integer_power(base, -exponent))
    if exponent == 0:
        return one
    half = raise_to_integer_power(base, exponent // 2)
    square = apply_primitive("mul", base.dtype, half, half)
    return apply_primitive("mul", base.dtype, square, base) if exponent % 2 else square
