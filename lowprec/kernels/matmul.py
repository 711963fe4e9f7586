"""The product of 16-bit or block-quantized matrices, summed in fp32 and rounded once."""

import functools
import os

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.formats import block_format
from lowprec.kernels import gpu
from lowprec.kernels.blocks import decode
from lowprec.kernels.cpu.library import DTYPE_CODES, Argument
from lowprec.kernels.dispatch import library_for, op, require, wide
from lowprec.kernels.int8 import rotated_and_rounded
from lowprec.kernels.memory import empty
from lowprec.notices import notice_once
from lowprec.precision import dtype_support, facts

_INT16, _EXACT, _INT8 = range(3)  # the Method enum of cpu/src/matmul_tile.h
FEW_ROWS = 4  # up to here a product is bound by reading the weights, and is computed as they lie


@functools.cache
def exact_requested() -> bool:
    """Whether `LOWPREC_MATMUL` rules out the integer method."""
    choice = os.environ.get("LOWPREC_MATMUL", "").strip().lower() or "auto"
    if choice not in ("auto", "exact"):
        raise ConfigError(f"LOWPREC_MATMUL={choice} is unknown. Use auto or exact.")
    return choice == "exact"


def onednn_has_bf16() -> bool:
    """Whether torch's own matmul can use bf16 hardware. Naming a kernel set turns it off."""
    return (
        not os.environ.get("LOWPREC_ISA")
        and dtype_support(torch.bfloat16, "cpu").level == "native"
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@functools.cache
def onednn_is_faster() -> bool:
    """Whether dense bf16 products go to torch's own matmul."""
    features = facts.cpu_features()
    # Intel's AVX512-BF16 is slower than its fp32, and a third as fast as its int16. Only AMD has SSE4a.
    fast_hardware = bool(features & {"amx_bf16", "bf16"}) or features >= {"avx512_bf16", "sse4a"}
    return fast_hardware and onednn_has_bf16()


def goes_to_onednn(rows: int, *dtypes: torch.dtype, int8: bool = False) -> bool:
    """It gives only bf16 from bf16: it would round an fp32 result, and need blocks decoded whole and rounded."""
    return onednn_is_faster() and not int8 and rows > FEW_ROWS and all(dtype == torch.bfloat16 for dtype in dtypes)


def method(dtype: torch.dtype, int8: bool) -> int:
    """What the kernels round operands of this dtype to."""
    if int8:
        return _INT8
    return _EXACT if dtype != torch.bfloat16 or exact_requested() else _INT16


def stored_shape(b: Tensor, format: str | None) -> tuple[int, int]:
    """Rows and depth of the matrix that `b` stores. Blocks lie along whichever axis is contiguous."""
    rows, depth = b.shape
    if format is None:
        return rows, depth
    width = block_format(format).width
    return (rows, width(depth)) if b.stride(1) == 1 else (width(rows), depth)


def operand(x: Tensor, format: str | None) -> tuple[Argument, ...]:
    """A matrix as the kernels take one: its address, type and stride in bytes, and whether it is transposed."""
    if 1 not in x.stride():
        x = x.contiguous()
    transposed = x.stride(1) != 1
    code = block_format(format).ggml_type if format else DTYPE_CODES[x.dtype]
    return x, code, x.stride(int(transposed)) * x.element_size(), transposed


def _fake(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    int8: bool = False,
    panels: Tensor | None = None,
) -> Tensor:
    return a.new_empty(a.shape[0], stored_shape(b, format)[0], dtype=dtype)


@op(fake=_fake)
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    int8: bool = False,
    panels: Tensor | None = None,
) -> Tensor:
    """`alpha * a @ b.T + bias` in `dtype`, by default `a`'s. Transposed views cost no copy.

    `bias` is one row or a whole matrix. With `format`, `b` is that block format's bytes, or their transposed view.
    With `int8`, both operands are first rounded to eight bits, as `int8.py` defines. `panels` is `b` so
    rounded, if `JointWeights.panels` has packed it beforehand.
    """
    _check(a, b, bias, format)
    dtype = dtype or a.dtype
    if format and len(a) <= FEW_ROWS and b.stride(1) == 1 and dtype in DTYPE_CODES and gpu.serves(a):
        from lowprec.kernels.gpu.matvec import matvec

        out = _fake(a, b, None, format, dtype)
        matvec(out, a, b, None if bias is None else bias.contiguous(), format, alpha)
        return out
    library = library_for(a)
    by_hardware = not a.is_cpu or goes_to_onednn(len(a), a.dtype, b.dtype, dtype, int8=int8)
    if library and dtype in DTYPE_CODES and not by_hardware and (format or a.dtype != torch.float32):
        out = empty(a, (len(a), stored_shape(b, format)[0]), dtype)
        addend = (None, 0) if bias is None else (bias.to(dtype).contiguous(), out.shape[1] * (bias.ndim - 1))
        operands = (*operand(a, None), *operand(b, format))
        library.call(
            "matmul", *operands, *out.shape, a.shape[1], out, dtype, *addend, method(a.dtype, int8), panels, alpha
        )
        return out
    if not by_hardware:
        a = wide(a)
    if format:
        b = decode(b, format, a.dtype) if b.stride(1) == 1 else decode(b.T, format, a.dtype).T
    with torch.autocast(a.device.type, enabled=False):
        if int8 and len(a) > FEW_ROWS:
            a, b = rotated_and_rounded(a), rotated_and_rounded(b)
        if dtype == torch.float32 and a.element_size() == 2:
            total = _unrounded(a, b.T)
            total = total if alpha == 1 else total.mul_(alpha)
            return total if bias is None else total.add_(bias)
        offset = a.new_zeros(()) if bias is None else bias.to(a.dtype)
        return torch.addmm(offset, a, b.to(a.dtype).T, beta=0 if bias is None else 1, alpha=alpha).to(dtype)


@functools.cache
def _sums_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's matmul can keep its fp32 sums. That depends on the card and the build, so it is tried."""
    x = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        torch.mm(x, x, out_dtype=torch.float32)
    except RuntimeError:
        notice_once(f"torch cannot give fp32 products of {dtype} on {device}, so logits are computed in fp32, slowly.")
        return False
    return True


def _unrounded(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32) if _sums_into_fp32(a.device, a.dtype) else a.float() @ b.float()


def check_operands(a: Tensor, b: Tensor, format: str | None) -> None:
    if b.dtype != (torch.uint8 if format else a.dtype) or a.device != b.device:
        raise ValueError(f"Cannot multiply {a.dtype} on {a.device} by {b.dtype} on {b.device}")
    if format:
        whole = 1 in b.stride() and b.shape[int(b.stride(1) == 1)] % block_format(format).block_bytes == 0
        require(whole, "The rows of a quantized matrix must be contiguous, whole blocks")
    if (shape := stored_shape(b, format))[1] != a.shape[-1]:
        raise ValueError(f"Cannot multiply an input of width {a.shape[-1]} by a weight of shape {shape}")


def _check(a: Tensor, b: Tensor, bias: Tensor | None, format: str | None) -> None:
    require(a.ndim == b.ndim == 2, "matmul takes two matrices")
    check_operands(a, b, format)
    if bias is not None:
        rows = stored_shape(b, format)[0]
        require(
            bias.shape in ((rows,), (len(a), rows)) and bias.device == a.device,
            "The bias needs a value for each output",
        )
