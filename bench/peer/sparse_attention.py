"""Causal attention on a GPU within documents or a window, in PyTorch's ways that skip what is hidden."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def ways(length: int, documents: list[int], window: int) -> dict[str, Callable[..., Tensor]]:
    """The block mask is built ahead, and not timed."""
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

    mask = create_block_mask(sees, None, None, length, length, device="cuda")
    return {"FlexAttention": partial(torch.compile(flex_attention, dynamic=False), block_mask=mask), "FlashAttention": by_lengths}
