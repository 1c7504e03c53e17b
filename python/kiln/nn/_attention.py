"""The layers that have children. Those are Python modules, so that a program can replace them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _kiln
from .._ops.functions import empty, gelu, relu, zeros
from .._tensor import Tensor
from .._types import DeviceLike, DTypeLike
from . import init
from ._generated import Dropout, LayerNorm, Linear
from ._module import Module, Parameter


class MultiheadAttention(Module):
    """Attention with `num_heads` heads, between projections of its inputs [length, batch, features].

    They may lack the batch, or with `batch_first` have it first. `kdim` and `vdim` are the features of the key and the
    value, by default `embed_dim`. `dropout` is of the attention weights.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads != 0:
            raise _kiln.Error(f"MultiheadAttention: an embed_dim of {embed_dim} does not split into {num_heads} heads")
        if not 0 <= dropout <= 1:
            raise _kiln.Error(f"MultiheadAttention: dropout must be in [0, 1] but is {dropout}")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))

        def add_projection(name: str, is_wanted: bool, *shape: int) -> None:
            self.register_parameter(name, Parameter(init.xavier_uniform_(empty(shape))) if is_wanted else None)

        has_one = self.kdim == self.vdim == embed_dim
        add_projection("in_proj_weight", has_one, 3 * embed_dim, embed_dim)
        for letter, features in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            add_projection(f"{letter}_proj_weight", not has_one, embed_dim, features)
        self.register_parameter("in_proj_bias", Parameter(zeros(3 * embed_dim)) if bias else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)
        self.to(device=device, dtype=dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if they are needed, which takes much more time and memory.

        A mask is bool and true where a key is hidden, or floating and added to the scores. `key_padding_mask` is
        [batch, keys], and `attn_mask` [queries, keys] or [batch * heads, queries, keys]. `is_causal` needs no mask.
        """
        separate = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        matrices = separate if self.in_proj_weight is None else [self.in_proj_weight]
        options: dict[str, Any] = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "is_causal": is_causal}
        options |= {"need_weights": need_weights, "average_attn_weights": average_attn_weights}
        heads = self.num_heads, self.dropout if self.training else 0.0, self.batch_first
        mixed, weights = _kiln.attend([query, key, value], matrices, self.in_proj_bias, *heads, options)
        return self.out_proj(mixed), weights


class TransformerEncoderLayer(Module):
    """Self-attention and then a network of two layers, each of which is added to its input.

    `activation` is "relu", "gelu" or a function. With `norm_first` each branch's input is normalised, and not the sum.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        named: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}
        if isinstance(activation, str) and activation not in named:
            raise _kiln.Error(f"TransformerEncoderLayer: activation is {activation!r} but must be 'relu' or 'gelu'")
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = named[activation] if isinstance(activation, str) else activation
        self.norm_first = norm_first
        self.to(device=device, dtype=dtype)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """The layer's result. The masks are those of `MultiheadAttention`."""

        def attend(x: Tensor) -> Any:
            return self.dropout1(self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0])

        def feed_forward(x: Tensor) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        for branch, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            src = src + branch(norm(src)) if self.norm_first else norm(src + branch(src))
        return src
