"""A layer of SwiGLU experts on a GPU, made of PyTorch's grouped product."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_experts(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int, weighs_units: bool) -> Tensor:
    """Weighs the hidden units or the experts' outputs. The former spares the backward pass those outputs."""
    logits, chosen = F.linear(x, router).float().topk(top_k)
    p = logits.softmax(-1).to(x.dtype)
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.transpose(1, 2), ends).chunk(2, -1)
    units = F.silu(gate) * up
    if weighs_units:
        units = units * p.flatten()[order, None]
    y = torch._grouped_mm(units, down.transpose(1, 2), ends)[order.argsort()].view(len(x), top_k, -1)
    return (y if weighs_units else y * p[..., None]).sum(1)


def grouped_ways(top_k: int) -> dict[str, Callable[..., Tensor]]:
    compiled = torch.compile(grouped_experts, dynamic=False)
    return {
        "compiled": partial(compiled, top_k=top_k, weighs_units=False),
        "compiled, weighing the units": partial(compiled, top_k=top_k, weighs_units=True),
    }
