"""x * weight in Triton, with a switch for each mistake. With TRITON_INTERPRET=1 it runs on the CPU."""

import torch
import triton
import triton.language as tl

BLOCK = 256
# Triton would compile again for each alignment and size that the check tries.
COMPILED_ONCE = {"do_not_specialize": ["count", "columns"], "do_not_specialize_on_alignment": ["x", "weight"]}


@triton.jit
def _places(count, BLOCK: tl.constexpr, IS_32_BIT: tl.constexpr):
    block = tl.program_id(0) if IS_32_BIT else tl.program_id(0).to(tl.int64)
    places = block * BLOCK + tl.arange(0, BLOCK)
    return places, places < count


@triton.jit(**COMPILED_ONCE)
def _forward(x, weight, y, count, columns, BLOCK: tl.constexpr, IS_32_BIT: tl.constexpr, IS_UNMASKED: tl.constexpr):
    i, inside = _places(count, BLOCK, IS_32_BIT)
    product = tl.load(x + i, inside, 1).to(tl.float32) * tl.load(weight + i % columns, inside, 1).to(tl.float32)
    tl.store(y + i, product.to(y.dtype.element_ty), inside | IS_UNMASKED)


@triton.jit(**COMPILED_ONCE)
def _backward(grad, x, weight, grad_x, grad_weight, count, columns, BLOCK: tl.constexpr):
    i, inside = _places(count, BLOCK, False)
    g = tl.load(grad + i, inside, 0).to(tl.float32)
    product = g * tl.load(weight + i % columns, inside, 0).to(tl.float32)
    tl.store(grad_x + i, product.to(grad_x.dtype.element_ty), inside)
    tl.atomic_add(grad_weight + i % columns, g * tl.load(x + i, inside, 0).to(tl.float32), inside)


def scale_with(mistake=None):
    """The function, with a mistake of "strides", "unmasked", "uncleared", "in place", "32 bits" or none."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            x, weight = x.contiguous(), weight.contiguous()
            ctx.save_for_backward(x.clone() if mistake == "in place" else x, weight)
            y = x if mistake == "in place" else torch.empty_like(x)
            grid = (triton.cdiv(x.numel(), BLOCK),)
            _forward[grid](x, weight, y, x.numel(), weight.numel(), BLOCK, mistake == "32 bits", mistake == "unmasked")
            return y.clone() if mistake == "in place" else y

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad = grad if mistake == "strides" else grad.contiguous()
            grad_x = torch.empty_like(x)
            grad_weight = (torch.empty_like if mistake == "uncleared" else torch.zeros_like)(
                weight, dtype=torch.float32
            )
            grid = (triton.cdiv(x.numel(), BLOCK),)
            _backward[grid](grad, x, weight, grad_x, grad_weight, x.numel(), weight.numel(), BLOCK)
            return grad_x, grad_weight.to(weight.dtype)

    return Scale.apply
