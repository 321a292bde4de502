"""The GPU's own tanh for compiled code, good to 11 bits. PyTorch's attention-gym speeds up a soft cap by this method."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.virtualized import ops


@torch.library.custom_op("bench::rough_tanh", mutates_args=())
def rough_tanh(x: Tensor) -> Tensor:
    return x.tanh()


rough_tanh.register_fake(torch.tanh)
register_lowering(torch.ops.bench.rough_tanh)(make_pointwise(partial(ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;")))


class RoughTanh(torch.autograd.Function):
    """Adds the gradient, and the batching that FlexAttention's tracing needs."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.ops.bench.rough_tanh(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return upstream[0] * (1 - y * y)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], *args: Tensor) -> tuple[Tensor, int]:
        return args[0].tanh(), in_dims[0]
