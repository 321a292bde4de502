"""Times generation on a GPU, on request. Its argument is a folder with a model's config.json."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import clocks
from protocol import reply

Samples = dict[str, list[float]]
Attend = Callable[[Tensor, Tensor, Tensor], Any]


@cache
def load(folder: str) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()


def time_generation(folder: str, requests: int, prompt: int, tokens: int) -> Samples:
    """Gives the time of a prompt if no tokens follow the first, and otherwise that of a step."""
    model, ids = load(folder), torch.randint(1000, (requests, prompt), device="cuda")

    def seconds(new_tokens: int, **options: object) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(ids, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False, pad_token_id=0, **options)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    prompts = [seconds(1) for _ in range(6)][1:]
    if tokens == 0:
        return {"transformers": prompts}
    # With a static cache, generate compiles the steps and replays them as CUDA graphs.
    torch.compiler.reset()
    wholes = [seconds(1 + tokens, cache_implementation="static") for _ in range(3)][1:]
    return {"transformers, static cache, compiled": [(min(wholes) - min(prompts)) / tokens]}


@cache
def attention_steps(layers: int, heads: int, key_heads: int, tokens: int, dim: int) -> dict[str, clocks.Step]:
    """Leaves out the storing of the new key and value, which fusegrad's time includes."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, caches = normal(1, heads, 1, dim), [normal(2, 1, key_heads, tokens, dim).unbind() for _ in range(layers)]

    def grouped(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def folded(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return grouped(backend, q.view(1, key_heads, -1, dim), k, v)

    ways: dict[str, Attend] = {"FlexAttention": partial(torch.compile(flex_attention, dynamic=False), enable_gqa=True)}
    for name, backend in {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}.items():
        ways[name], ways[f"{name}, heads as queries"] = partial(grouped, backend), partial(folded, backend)

    def step(attend: Attend) -> None:
        for k, v in caches:
            attend(q, k, v)

    for attend in ways.values():
        step(attend)
    return {name: partial(step, attend) for name, attend in ways.items()}


def time_attention(shape: list[int], seconds: float) -> Samples:
    """Gives the time of one layer."""
    return {name: [t / shape[0] for t in clocks.device_times(step, seconds)] for name, step in attention_steps(*shape).items()}


def serve(folder: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    reply({"Version": f"PyTorch {torch.__version__}; transformers {transformers.__version__}"})
    for line in sys.stdin:
        request = json.loads(line)
        op, shape = request["workload"]["op"], request["workload"]["shape"]
        reply(time_generation(folder, *shape) if op == "generate" else time_attention(shape, request["seconds"]))


if __name__ == "__main__":
    serve(sys.argv[1])
