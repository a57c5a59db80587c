# Written by tools/write_stubs.py.
# fmt: off
# ruff: noqa: E501, RUF022

from lazulite._native import array
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice

__all__ = [
    "abs",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "conjugate",
    "cos",
    "cosh",
    "divide",
    "equal",
    "erf",
    "erfinv",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log10",
    "log1p",
    "log2",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "power",
    "real",
    "remainder",
    "right_shift",
    "rint",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]

def abs(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The absolute value of each element."""
def negative(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element with its sign reversed."""
def sign(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """-1, 0 or 1 by each element's sign; z / |z| for complex z."""
def floor(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element rounded down."""
def ceil(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element rounded up."""
def trunc(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element rounded towards zero."""
def rint(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element rounded to the nearest integer, ties to even."""
def square(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element times itself."""
def sqrt(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The square root of each element."""
def rsqrt(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """One over the square root of each element."""
def exp(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """e raised to each element."""
def expm1(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """exp(a) - 1, accurate also near zero."""
def log(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The natural logarithm of each element."""
def log2(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The base-2 logarithm of each element."""
def log10(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The base-10 logarithm of each element."""
def log1p(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """log(1 + a), accurate also near zero."""
def sin(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The sine of each element, taken in radians."""
def cos(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The cosine of each element, taken in radians."""
def tan(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The tangent of each element, taken in radians."""
def arcsin(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The angle whose sine is each element."""
def arccos(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The angle whose cosine is each element."""
def arctan(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The angle whose tangent is each element."""
def sinh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The hyperbolic sine of each element."""
def cosh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The hyperbolic cosine of each element."""
def tanh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The hyperbolic tangent of each element."""
def arcsinh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The inverse of `sinh`, for each element."""
def arccosh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The inverse of `cosh`, for each element."""
def arctanh(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The inverse of `tanh`, for each element."""
def erf(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The Gauss error function of each element."""
def erfinv(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The inverse of `erf`, for each element."""
def sigmoid(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """1 / (1 + exp(-a)), with no overflow."""
def logical_not(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where an element is zero."""
def bitwise_invert(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """Each element with every bit flipped."""
def conjugate(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The complex conjugate of each element."""
def real(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The real part of each element."""
def imag(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The imaginary part of each element."""
def isnan(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where an element is NaN."""
def isinf(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where an element is infinite, of either sign."""
def isfinite(a: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where an element is not NaN or infinite."""
def add(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a + b, with broadcasting."""
def subtract(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a - b, with broadcasting."""
def multiply(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a * b, with broadcasting."""
def divide(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a / b, with broadcasting. Integers give float32."""
def floor_divide(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a / b rounded down. For integers, a // 0 is 0."""
def remainder(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a - (a // b) * b, which has the sign of b."""
def power(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a raised to b. Integer results are rounded towards zero."""
def maximum(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The larger of a and b, or NaN if either is NaN."""
def minimum(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The smaller of a and b, or NaN if either is NaN."""
def logaddexp(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """log(exp(a) + exp(b)), with no overflow."""
def arctan2(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """The angle of the point (b, a), from -pi to pi."""
def equal(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a == b, with broadcasting."""
def not_equal(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a != b, with broadcasting."""
def less(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a < b, with broadcasting."""
def less_equal(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a <= b, with broadcasting."""
def greater(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a > b, with broadcasting."""
def greater_equal(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a >= b, with broadcasting."""
def logical_and(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where both a and b are not zero."""
def logical_or(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """True where a or b is not zero."""
def bitwise_and(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a & b, for integers and booleans."""
def bitwise_or(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a | b, for integers and booleans."""
def bitwise_xor(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a ^ b, for integers and booleans."""
def left_shift(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a << b. A shift past the width gives 0."""
def right_shift(a: ScalarOrArray, b: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """a >> b, keeping the sign of a."""
def where(condition: ScalarOrArray, x: ScalarOrArray, y: ScalarOrArray, *, stream: StreamOrDevice = None) -> array:
    """x where the condition holds and y elsewhere."""
