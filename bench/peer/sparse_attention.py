"""Causal attention on a GPU with further options, in PyTorch's ways that skip what is hidden. Masks are built ahead, and not timed."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Function = Callable[..., Tensor]


def flex(length: int, sees: Function, batch: int | None = None, score_mod: Function | None = None) -> Function:
    mask = create_block_mask(sees, batch, None, length, length, device="cuda")
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, score_mod=score_mod)


def ways(length: int, documents: list[int], window: int) -> dict[str, Function]:
    lengths = documents or [length]
    ids = torch.repeat_interleave(torch.tensor(lengths, device="cuda"))
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")

    def sees(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (i - j < window if window else ids[i] == ids[j])

    def by_lengths(*qkv: Tensor) -> Tensor:
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in qkv)
        bounds = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        longest = max(lengths)
        out = torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, longest, longest, 0.0, True, False, **bounds)[0]
        return out.transpose(0, 1).unsqueeze(0)

    return {"FlexAttention": flex(length, sees), "FlashAttention": by_lengths}


def capped_ways(length: int, cap: float) -> dict[str, Function]:
    """Only FlexAttention takes a cap. It is fastest with the GPU's own tanh, which Inductor is made to print from here on."""
    from torch._inductor.codegen.triton import TritonOverrides as Printer

    Printer.tanh = staticmethod(partial(Printer.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;"))  # type: ignore[method-assign]

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _i: Tensor, _j: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return {"FlexAttention with an 11-bit tanh": flex(length, lambda _batch, _head, i, j: i >= j, score_mod=capped)}


def padded_ways(length: int, padding: list[int]) -> dict[str, Function]:
    """The sequences are padded on the left."""
    starts = torch.tensor(padding, device="cuda")
    hidden = torch.arange(length, device="cuda") < starts[:, None, None, None]
    bias = torch.where(hidden, -1e4, 0.0).bfloat16().expand(-1, -1, length, -1)

    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Calls cuDNN directly, since the public function takes no mask beside the causal one."""
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, 0.0, True)[0]

    def by_sequence(*qkv: Tensor) -> Tensor:
        parts = []
        for start, *sequence in zip(padding, *(x.split(1) for x in qkv)):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = F.scaled_dot_product_attention(*(x[:, :, start:] for x in sequence), is_causal=True)
            parts.append(F.pad(out, (0, 0, start, 0)))
        return torch.cat(parts)

    skipping = flex(length, lambda batch, _head, i, j: (i >= j) & (j >= starts[batch]), len(padding))
    return {"FlexAttention": skipping, "cuDNN": masked, "cuDNN, one call a sequence": by_sequence}
