"""The ways in which PyTorch and Liger Kernel compute each workload."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparse_attention
from experts import grouped_ways

Function = Callable[..., Tensor]
Ways = dict[str, Function]

IGNORED = -100


@dataclass
class Workload:
    """As in workloads.go, on a device."""

    op: str
    dtype: str
    shape: list[int]
    axis: int
    backward: bool
    lengths: list[int]
    indices: list[int]
    documents: list[int]
    window: int
    ignored: int
    cap: float
    dropout: float
    padding: list[int]
    device: str

    def constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, self.dtype), device=self.device)

    def variable(self, *shape: int) -> Tensor:
        return self.constant(*shape).requires_grad_(self.backward)

    def head(self) -> Tensor:
        return self.constant(self.shape[2], self.shape[1]) * self.shape[1] ** -0.5

    def labels(self) -> Tensor:
        rows = self.shape[0]
        labels = torch.randint(self.shape[-1], (rows,), device=self.device)
        labels[torch.randperm(rows, device=self.device)[: rows * self.ignored // 100]] = IGNORED
        return labels


def ways_of(w: Workload) -> tuple[Ways, list[Tensor]]:
    """Returns the functions that compute w, by name, and their arguments."""
    if w.op in ("ragged", "grouped"):
        return ragged(w)
    if w.op == "experts":
        return experts(w)
    if w.op == "attention":
        return attention(w), [w.variable(*w.shape) for _ in "qkv"]
    function, args = formula(w)
    ways: Ways = {"eager": function, "compiled": torch.compile(function, dynamic=False), **in_liger(w)}
    if w.ignored:
        return {f"{name}, on the kept rows": partial(on_kept_rows, way) for name, way in ways.items()}, args
    return ways, args


def on_kept_rows(loss: Function, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    kept = (labels != IGNORED).nonzero().squeeze(1)
    return loss(x.index_select(0, kept), weight, labels.index_select(0, kept))


def formula(w: Workload) -> tuple[Function, list[Tensor]]:
    op, shape = w.op, w.shape
    if op == "segments":
        return (lambda x, weights: torch.bmm(x, weights)), [w.variable(*shape[:3]), w.variable(shape[0], *shape[2:])]
    if op in ("linear-loss", "frozen-loss"):
        weight = w.head().requires_grad_(w.backward and op == "linear-loss")
        return (lambda x, weight, y: F.cross_entropy(F.linear(x, weight), y)), [w.variable(*shape[:2]), weight, w.labels()]
    if op == "master-loss":
        master = w.head().float().requires_grad_(w.backward)
        return (lambda x, weight, y: F.cross_entropy(F.linear(x, weight.to(x.dtype)), y)), [w.variable(*shape[:2]), master, w.labels()]
    if op == "linear-divergence":
        return linear_divergence, [w.variable(*shape[:2]), w.head().requires_grad_(w.backward), w.constant(*shape[:2]), w.head()]
    if op in ("linear", "blas"):
        return (lambda x, weight: F.linear(x, weight)), [w.variable(*shape[:2]), w.variable(shape[2], shape[1])]
    if op == "frozen":
        return (lambda x, weight: F.linear(x, weight)), [w.variable(*shape[:2]), w.constant(shape[2], shape[1])]
    x = w.variable(*shape)
    if op == "cross-entropy":
        return (lambda x, y: F.cross_entropy(x, y)), [x, w.labels()]
    if op == "divergence":
        return divergence, [x, w.constant(*shape)]
    if op == "js-divergence":
        return js_divergence, [x, w.constant(*shape)]
    if op == "rms-norm":
        return (lambda x, gain: F.rms_norm(x, shape[1:], gain, 1e-5)), [x, w.variable(shape[1])]
    if op == "layer-norm":
        return (lambda x, gain, bias: F.layer_norm(x, shape[1:], gain, bias)), [x, w.variable(shape[1]), w.variable(shape[1])]
    if op == "swiglu":
        return (lambda gate, up: F.silu(gate) * up), [x, w.variable(*shape)]
    if op == "add":
        return (lambda a, b: a + b), [x, w.variable(*shape)]
    if op == "rotary":
        return rotary, [x, w.constant(*shape[2:]), w.constant(*shape[2:])]
    if op == "masked":
        return masked_softmax, [x, torch.rand(shape[0], 1, *shape[2:], device=w.device) < 0.1]
    if op == "causal":
        return causal_softmax, [x]
    of_one: Ways = {
        "gelu": lambda x: F.gelu(x),
        "dropout": lambda x: F.dropout(x, 0.1),
        "split-heads": lambda x: x.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous(),
        "merge-heads": lambda x: x.transpose(1, 2).flatten(2),
        "cast": lambda x: x.bfloat16(),
        "softmax": lambda x: torch.softmax(x, w.axis),
        "log-softmax": lambda x: torch.log_softmax(x, w.axis),
        "log-sum-exp": lambda x: torch.logsumexp(x, w.axis),
    }
    return of_one[op], [x]


def divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)


def linear_divergence(student: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Tensor:
    return divergence(F.linear(student, weight), F.linear(teacher, teacher_weight))


def js_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    q, p = log_q.exp(), log_p.exp()
    log_m = ((p + q) / 2).log()
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum() / (2 * len(student))


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def masked_softmax(x: Tensor, hidden: Tensor) -> Tensor:
    return torch.softmax((x * 0.125).masked_fill(hidden, -torch.inf), -1)


def causal_softmax(x: Tensor) -> Tensor:
    """Makes its mask from positions, so that compiled code reads none."""
    places = torch.arange(x.shape[-1], device=x.device)
    return masked_softmax(x, places > places[:, None])


def in_liger(w: Workload) -> Ways:
    if w.device != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return {}
    import liger_kernel.transformers.functional as liger

    if w.op == "linear-loss":
        loss = liger.liger_fused_linear_cross_entropy
        return {"Liger": loss, "Liger in large chunks": partial(loss, chunk_mem_const=8), **on_hopper()}
    functions: Ways = {
        "master-loss": lambda x, weight, y: liger.liger_fused_linear_cross_entropy(x, weight.to(x.dtype), y, chunk_mem_const=8),
        "linear-divergence": partial(liger.liger_fused_linear_jsd, jsd_beta=0.0),
        "softmax": liger.liger_softmax,
        "cross-entropy": liger.liger_cross_entropy,
        "divergence": lambda *logits: liger.liger_kl_div(
            *(x.log_softmax(-1, torch.float32) for x in logits), reduction="batchmean", log_target=True
        ),
        "rms-norm": lambda x, gain: liger.liger_rms_norm(x, gain, 1e-5),
        "layer-norm": lambda x, gain, bias: liger.liger_layer_norm(x, gain, bias, 1e-5),
        "swiglu": liger.liger_swiglu,
    }
    return {"Liger": functions[w.op]} if w.op in functions else {}


def on_hopper() -> Ways:
    """Returns Liger's two linear losses for Hopper, which need NVIDIA's CuTe DSL."""
    if torch.cuda.get_device_capability() != (9, 0):
        return {}

    def recomputing(*args: Tensor) -> Tensor:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

        return LigerFusedLinearScaledCrossEntropyFunction.apply(*args).mean()

    def holding(*args: Tensor) -> Tensor:
        from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

        return liger_fused_linear_cross_entropy_sm90(*args)

    return {"Liger for Hopper": recomputing, "Liger for Hopper, holding the logits": holding}


def ragged(w: Workload) -> tuple[Ways, list[Tensor]]:
    count, rows, inputs, outputs = w.shape
    args = [w.variable(count * rows, inputs), w.variable(count, inputs, outputs)]
    chosen = torch.tensor(w.indices, device=w.device)
    ends = torch.tensor(w.lengths, device=w.device).cumsum(0).int()

    def loop(x: Tensor, weights: Tensor) -> Tensor:
        matrices = weights.unbind()
        return torch.cat([part @ matrices[i] for part, i in zip(x.split(w.lengths), w.indices)])

    def grouped(x: Tensor, weights: Tensor) -> Tensor:
        return torch._grouped_mm(x, weights, ends)

    if w.op == "grouped":
        return {"grouped product": grouped}, args
    return {"loop": loop, "gather and grouped product": lambda x, weights: grouped(x, weights.index_select(0, chosen))}, args


def experts(w: Workload) -> tuple[Ways, list[Tensor]]:
    """On the CPU, gives each expert tensors of its own, which spares autograd the stacking of their gradients."""
    tokens, width, hidden, count, top_k = w.shape

    def weight(*shape: int) -> Tensor:
        return (w.constant(*shape) * (3 * shape[-1]) ** -0.5).requires_grad_(w.backward)

    if w.device != "cpu":
        stacks = [weight(count, 2 * hidden, width), weight(count, width, hidden)]
        return grouped_ways(top_k), [w.variable(tokens, width), weight(count, width), *stacks]

    def loop(x: Tensor, router: Tensor, *matrices: Tensor) -> Tensor:
        logits, chosen = F.linear(x, router).topk(top_k)
        p, y = logits.softmax(-1), torch.zeros_like(x)
        for e in range(count):
            token, place = torch.where(chosen == e)
            gate, up = F.linear(x.index_select(0, token), matrices[e]).chunk(2, -1)
            y.index_add_(0, token, F.linear(F.silu(gate) * up, matrices[count + e]) * p[token, place, None])
        return y

    matrices = [weight(2 * hidden, width) for _ in range(count)] + [weight(width, hidden) for _ in range(count)]
    return {"loop": loop}, [w.variable(tokens, width), weight(count, width), *matrices]


def attention(w: Workload) -> Ways:
    """Has no compiled way, since that would call the same kernels."""
    attend = partial(F.scaled_dot_product_attention, is_causal=True, dropout_p=w.dropout)

    def by_document(*args: Tensor) -> Tensor:
        return torch.cat([attend(*parts) for parts in zip(*(x.split(w.documents, 2) for x in args))], 2)

    if w.device == "cuda" and (w.documents or w.window):
        return sparse_attention.ways(w.shape[2], w.documents, w.window)
    if w.cap:
        return sparse_attention.capped_ways(w.shape[2], w.cap)
    if w.padding:
        return sparse_attention.padded_ways(w.shape[2], w.padding)
    if w.documents:
        return {"one call a document": by_document}
    if w.device != "cuda" or w.dtype == "float32":
        return {"eager": attend}

    def on(backend: SDPBackend, *args: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(*args)

    return {"FlashAttention": partial(on, SDPBackend.FLASH_ATTENTION), "cuDNN": partial(on, SDPBackend.CUDNN_ATTENTION)}
