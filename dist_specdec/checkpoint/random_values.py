"""Stand-in weights, made on the device, that keep activations near 1 through any depth."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from dist_specdec.config.tensors import StoredTensor

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_AT_ONCE = 1 << 22  # values in a block of rows, which has one seed


def plain(stored: StoredTensor, dtype: torch.dtype, device: torch.device, *spans: range) -> Tensor:
    """A slice of an unquantized tensor.

    Vectors are norms or scalars, so they lie near 1, but for the queries' norm.
    """
    if len(stored.shape) == 1:
        # Gemma 4 leaves the scaling of scores to its head norms. Unscaled, attention is so sharp
        # that six layers magnify bf16's rounding to a third of the logits' spread.
        size = stored.shape[0] ** -0.5 if stored.name.endswith("q_norm.weight") else 1
        return _draw(stored, lambda x: (1 + x / 50) * size, dtype, device, spans)
    return _draw(stored, lambda x: x.mul_(stored.shape[-1] ** -0.5), dtype, device, spans)


def parts(
    stored: StoredTensor, device: torch.device, rows: range, inputs: range, groups: range
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A slice of a quantized matrix: its codes, scales and zeros."""
    how = stored.quantization
    assert how
    nibbles = stored.dtype == "I4"
    spread = 2.5 if nibbles else 32.0  # the codes' standard deviation

    def encode(x: Tensor) -> Tensor:
        if not nibbles:
            return x.mul_(spread).clamp_(-127, 127)
        codes = x.mul_(spread).add_(8.5).clamp_(0, 15).to(torch.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4

    kind = {"I4": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}[stored.dtype]
    codes = _draw(stored, encode, kind, device, (rows, inputs), 1 + nibbles)
    size, dtype = stored.shape[1] ** -0.5 / spread, FLOAT_TYPES[how.scales.dtype]
    scales = _draw(how.scales, lambda x: (1 + x / 10) * size, dtype, device, (rows, groups))
    return codes, scales, torch.full_like(scales, 8 * nibbles) if how.zeros else None


def _draw(
    stored: StoredTensor,
    shape_values: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    device: torch.device,
    spans: tuple[range, ...],
    per_element: int = 1,
) -> Tensor:
    """Normal values, seeded by name and block of rows so that they are the same however sliced."""
    rows, *rest = spans
    size = [len(span) for span in spans]
    size[-1] //= per_element
    values = torch.empty(size, dtype=dtype, device=device)
    if device.type == "meta":
        return values
    step = max(1, _AT_ONCE // torch.Size(stored.shape[1:]).numel())
    generator, others = torch.Generator(device), [slice(s.start, s.stop) for s in rest]
    for first in range(rows.start // step * step, rows.stop, step):
        generator.manual_seed(zlib.crc32(f"{stored.name} {first}".encode()))
        count = min(step, stored.shape[0] - first)
        block = torch.randn(count, *stored.shape[1:], generator=generator, device=device)
        start, stop = max(first, rows.start), min(first + count, rows.stop)
        wanted = block[start - first : stop - first, *others]
        values[start - rows.start : stop - rows.start] = shape_values(wanted)
    return values
