"""The bands of M in which different kinds of kernel win: decode, batched decode, short and long prefill."""

from .values import MAX_SIZE

M_BANDS = ((1, 16), (17, 128), (129, 1023), (1024, MAX_SIZE))
BAND_NAMES = ("M ≤ 16", "17-128", "129-1023", "M ≥ 1024")


def band_of(m: int) -> int:
    return next(index for index, (_, high) in enumerate(M_BANDS) if m <= high)
