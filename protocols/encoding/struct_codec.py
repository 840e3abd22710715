"""A lossless code for an array-like struct of numbers, in about a third of the bytes of its JSON.

Each value starts with a varint, whose lowest bits give its kind. A float is its shortest decimal form, so one
of four digits takes three bytes. A list of integers is delta-encoded, so a sorted row takes about one byte.
"""

from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate, pairwise
from math import inf, nan

import msgspec

from ..link.wire import InvalidFrameError
from .varints import encode_varints, iter_varints, to_signed, to_unsigned

_INTEGER, _FLOAT, _LIST, _CONSTANT = range(_KIND_COUNT := 4)
_CONSTANTS = (None, False, True, 0.0, -0.0, inf, -inf, nan)


def encode_struct(struct: msgspec.Struct) -> bytes:
    """Return the array-like `struct`, whose fields are numbers, booleans, None, or sequences of them."""
    return encode_varints(_encode_value(msgspec.to_builtins(struct)))


def decode_struct[T](data: bytes, struct_type: type[T]) -> T:
    """Return the `struct_type` that `encode_struct` wrote in `data`, or raise `InvalidFrameError`."""
    try:
        return msgspec.convert(_decode_value(iter_varints(data)), struct_type)
    except StopIteration, IndexError, RecursionError, ValueError, msgspec.ValidationError:
        raise InvalidFrameError("malformed") from None


def _encode_value(value: object) -> Iterator[int]:
    """Yield the non-negative integers that represent `value`."""
    if isinstance(value, list | tuple):
        has_only_integers = all(type(item) is int for item in value)
        yield (2 * len(value) + has_only_integers) * _KIND_COUNT + _LIST
        if has_only_integers:
            yield from (to_unsigned(item - previous) for previous, item in pairwise([0, *value]))
        else:
            yield from (code for item in value for code in _encode_value(item))
    elif type(value) is int:
        yield to_unsigned(value) * _KIND_COUNT + _INTEGER
    elif isinstance(value, float) and 0 < abs(value) < inf:
        sign, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
        yield (2 * to_unsigned(int(exponent)) + sign) * _KIND_COUNT + _FLOAT
        yield int("".join(map(str, digits)))
    else:
        yield list(map(repr, _CONSTANTS)).index(repr(value)) * _KIND_COUNT + _CONSTANT


def _decode_value(codes: Iterator[int]) -> object:
    """Return the next value in `codes`."""
    argument, kind = divmod(next(codes), _KIND_COUNT)
    if kind == _LIST:
        length, has_only_integers = divmod(argument, 2)
        if has_only_integers:
            return list(accumulate([to_signed(next(codes)) for _ in range(length)]))
        return [_decode_value(codes) for _ in range(length)]
    if kind == _FLOAT:
        exponent_code, sign = divmod(argument, 2)
        return float(f"{'-' * sign}{next(codes)}e{to_signed(exponent_code)}")
    return to_signed(argument) if kind == _INTEGER else _CONSTANTS[argument]
