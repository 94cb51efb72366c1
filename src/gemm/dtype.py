"""Element types and their usual spellings."""

from .values import choice

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp8_e4m3": 1, "fp32": 4}

_SPELLINGS = {
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "fp8_e4m3": ("fp8", "e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn"),
    "fp32": ("float32", "float", "f32", "tf32"),
}
_ALIASES = {
    prefix + spelling: name
    for name, spellings in _SPELLINGS.items()
    for spelling in spellings
    for prefix in ("", "torch.")
}


def parse_dtype(field: str, value: object) -> str:
    # A torch.dtype prints as its name, so it is understood without importing torch.
    return choice(field, str(value) if type(value).__name__ == "dtype" else value, ELEMENT_BYTES, _ALIASES)
