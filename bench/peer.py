"""Times PyTorch, and Liger Kernel if it is installed, for the Go benchmark: one JSON request a line in, one reply a line out."""

import importlib.util
import json
import os
import sys
import time
import warnings

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever a compiler prints must not reach the replies

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

warnings.simplefilter("ignore")
device = sys.argv[1]
torch.set_num_threads(int(sys.argv[2]))
wait = torch.cuda.synchronize if device == "cuda" else lambda: None
liger = None
if device == "cuda" and importlib.util.find_spec("liger_kernel"):
    import liger_kernel.transformers.functional as liger


def recipe(w):
    """Returns the function of a workload, and its arguments."""
    op, shape, axis = w["op"], w["shape"], w["axis"]

    def variable(*shape):
        return torch.randn(shape, dtype=getattr(torch, w["dtype"]), device=device, requires_grad=w["backward"])

    if op == "segments":
        return (lambda x, weights: torch.bmm(x, weights)), [variable(*shape[:3]), variable(shape[0], *shape[2:])]
    if op == "linear-loss":
        weight = (variable(shape[2], shape[1]).detach() * shape[1] ** -0.5).requires_grad_(w["backward"])
        labels = torch.randint(shape[2], shape[:1], device=device)
        return (lambda x, weight, y: F.cross_entropy(F.linear(x, weight), y)), [variable(*shape[:2]), weight, labels]
    if op in ("linear", "blas"):
        return (lambda x, weight: F.linear(x, weight)), [variable(*shape[:2]), variable(shape[2], shape[1])]
    if op == "cross-entropy":
        labels = torch.randint(shape[1], shape[:1], device=device)
        return (lambda x, y: F.cross_entropy(x, y)), [variable(*shape), labels]
    if op == "divergence":
        return (lambda x, teacher: F.kl_div(x.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)), [variable(*shape), variable(*shape).detach()]
    if op == "rms-norm":
        return (lambda x, gain: F.rms_norm(x, shape[1:], gain, 1e-5)), [variable(*shape), variable(shape[1])]
    if op == "layer-norm":
        return (lambda x, gain, bias: F.layer_norm(x, shape[1:], gain, bias)), [variable(*shape), variable(shape[1]), variable(shape[1])]
    if op in ("swiglu", "add"):
        return (lambda a, b: F.silu(a) * b if op == "swiglu" else a + b), [variable(*shape), variable(*shape)]
    if op == "rotary":
        tables = [variable(*shape[2:]).detach() for _ in range(2)]
        return (lambda x, cos, sin: x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin), [variable(*shape), *tables]
    of_one = {
        "gelu": lambda x: F.gelu(x),
        "dropout": lambda x: F.dropout(x, 0.1),
        "split-heads": lambda x: x.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous(),
        "merge-heads": lambda x: x.transpose(1, 2).flatten(2),
    }
    if op in of_one:
        return of_one[op], [variable(*shape)]
    if op == "cast":
        return (lambda x: x.bfloat16()), [variable(*shape)]
    if op == "masked":
        hidden = torch.rand(shape[0], 1, *shape[2:], device=device) < 0.1
    if op == "causal":
        hidden = torch.ones(shape[2:], dtype=torch.bool, device=device).triu(1)
    if op in ("masked", "causal"):
        return (lambda x, hidden: torch.softmax((x * 0.125).masked_fill(hidden, -torch.inf), -1)), [variable(*shape), hidden]
    along = {"softmax": torch.softmax, "log-softmax": torch.log_softmax, "log-sum-exp": torch.logsumexp}[op]
    return (lambda x: along(x, axis)), [variable(*shape)]


def in_liger(op):
    """Returns Liger's function of the same arguments, or None."""
    return liger and {
        "softmax": liger.liger_softmax,
        "cross-entropy": liger.liger_cross_entropy,
        "linear-loss": liger.liger_fused_linear_cross_entropy,
        "divergence": lambda x, teacher: liger.liger_kl_div(x.log_softmax(-1, torch.float32), teacher.log_softmax(-1, torch.float32), reduction="batchmean", log_target=True),
        "rms-norm": lambda x, gain: liger.liger_rms_norm(x, gain, 1e-5),
        "layer-norm": lambda x, gain, bias: liger.liger_layer_norm(x, gain, bias, 1e-5),
        "swiglu": liger.liger_swiglu,
    }.get(op)


def ragged(w):
    """Returns two ways to multiply ragged segments, which stand for eager and compiled."""
    (count, rows, k, n), lengths, indices = w["shape"], w["lengths"], w["indices"]
    like = dict(dtype=getattr(torch, w["dtype"]), device=device, requires_grad=w["backward"])
    args = [torch.randn(count * rows, k, **like), torch.randn(count, k, n, **like)]
    chosen = torch.tensor(indices, device=device)
    ends = torch.tensor(lengths, device=device).cumsum(0).int()

    def loop(x, weights):
        matrices = weights.unbind()
        return torch.cat([part @ matrices[i] for part, i in zip(x.split(lengths), indices)])

    def grouped(x, weights):
        return torch._grouped_mm(x, weights.index_select(0, chosen), ends)

    def gathered_already(x, weights):
        return torch._grouped_mm(x, weights, ends)

    if w["op"] == "grouped":
        return gathered_already, torch.compile(gathered_already, dynamic=False), args
    return loop, grouped, args


def attention(w):
    """Returns the FlashAttention back end and cuDNN's, where there is a choice."""
    like = dict(dtype=getattr(torch, w["dtype"]), device=device, requires_grad=w["backward"])

    def default(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def on(backend):
        def attend(*args):
            with sdpa_kernel(backend):
                return default(*args)

        return attend if device == "cuda" and w["dtype"] != "float32" else default

    return on(SDPBackend.FLASH_ATTENTION), on(SDPBackend.CUDNN_ATTENTION), [torch.randn(w["shape"], **like) for _ in range(3)]


def stepper(f, args):
    variables = [a for a in args if a.requires_grad]
    y = f(*args)
    upstream = torch.randn_like(y) if variables and y.dim() else None
    del y

    def step():
        y = f(*args)
        if variables:
            torch.autograd.grad(y, variables, upstream)
        wait()

    step()
    step()
    return step


def prepare(w):
    torch.compiler.reset()
    if w["op"] in ("ragged", "grouped"):
        f, other, args = ragged(w)
    elif w["op"] == "attention":
        f, other, args = attention(w)
    else:
        f, args = recipe(w)
        other = torch.compile(f, dynamic=False)
    steps = {}
    for way, function in zip(ways, [f, other, in_liger(w["op"])]):
        try:
            if function:
                steps[way] = stepper(function, args)
        except Exception as error:
            print(way, "cannot run", w["op"], w["shape"], str(error).splitlines()[0], file=sys.stderr)
    return steps


def sample(step, seconds):
    samples, begun = [], time.perf_counter()
    while not samples or time.perf_counter() - begun < seconds:
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return samples


def reply(value):
    print(json.dumps(value), file=replies, flush=True)


wait()
ways = ["PyTorch", "compiled"] + ["Liger"] * bool(liger)
reply({"Version": "PyTorch " + torch.__version__, "Ways": ways})
current, steps = None, {}
for line in sys.stdin:
    request = json.loads(line)
    if request["workload"] != current:
        current, steps = request["workload"], {}
        if device == "cuda":
            torch.cuda.empty_cache()
        steps = prepare(current)
    samples = {name: sample(step, request["seconds"]) for name, step in steps.items()}
    if device == "cpu":
        time.sleep(0.25)  # until OpenMP's threads stop spinning
    reply(samples)
