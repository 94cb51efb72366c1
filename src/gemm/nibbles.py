"""How 4-bit weights lie in memory. These functions take NumPy arrays and torch tensors alike.

Each of the N rows has K / 2 bytes. Within each 32 values of K, the word t (of 4) holds the values 2t and
2t + 1 of every eight: the even ones in its low half, and the odd ones in its high half. So one word is all
that one thread gives to two wgmmas, and a shift and a mask make two of its 16-bit values.
"""

from typing import Any

PACKED_LAYOUT = 2  # the version of this order, and of the scales beside it
PACKED_DEPTH = 32  # K is a multiple of this
MOST_SCALE_EXPONENT = 26  # the kernel multiplies a scale by 2^101, and the result must be finite
SYMMETRIC_ZERO = 8  # of int4 without zero points
E2M1_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

_DEPTH_AT = [8 * eight + 2 * word + odd for word in range(4) for odd in range(2) for eight in range(4)]
_BYTE_OF = [_DEPTH_AT.index(depth) // 2 for depth in range(PACKED_DEPTH)]


def pack_codes(codes: Any) -> Any:
    """From uint8 codes below 16, as [..., K], to [..., K / 2]."""
    spans = codes.reshape(*codes.shape[:-1], -1, PACKED_DEPTH)
    return (spans[..., _DEPTH_AT[::2]] | spans[..., _DEPTH_AT[1::2]] << 4).reshape(*codes.shape[:-1], -1)


def unpack_codes(packed: Any) -> Any:
    """The inverse of pack_codes."""
    spans = packed.reshape(*packed.shape[:-1], -1, PACKED_DEPTH // 2)[..., _BYTE_OF]
    spans = spans.reshape(*spans.shape[:-1], 2, 2, 8)
    spans[..., 1, :] >>= 4  # the second eight of every sixteen
    return (spans & 15).reshape(*packed.shape[:-1], -1)
