"""Trains the GPT of examples/gpt in PyTorch: one JSON request in, one reply out."""

import json
import os
import sys
import time

reply = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever a compiler prints must not reach the reply

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

job = json.load(sys.stdin)
c, device = job["Config"], job["Device"]
torch.set_num_threads(job["Threads"])
weights = {name: w.clone().requires_grad_() for name, w in load_file(job["Weights"], device=device).items()}
half, heads, seq = job["Dtype"] == "bfloat16", c["Heads"], c["Context"]
dim = c["Width"] // heads
angles = torch.outer(torch.arange(seq).double(), 10000 ** (-torch.arange(0, dim, 2).double() / dim)).repeat(1, 2).to(device)
cosines, sines = angles.cos().float(), angles.sin().float()


def linear(x, name):
    return F.linear(x, weights[name + ".weight"], weights.get(name + ".bias"))


def norm(x, name):
    if c["Classic"]:
        return F.layer_norm(x, x.shape[-1:], weights[name + ".weight"], weights[name + ".bias"], 1e-5)
    return F.rms_norm(x, x.shape[-1:], weights[name + ".weight"], 1e-5)


def rotary(x):
    first, second = x.chunk(2, -1)
    return x if c["Classic"] else (x * cosines + torch.cat([-second, first], -1) * sines).to(x.dtype)


def attention(x, name):
    q, k, v = (linear(x, f"{name}.{part}").unflatten(-1, (heads, dim)).transpose(1, 2) for part in ("query", "key", "value"))
    return linear(F.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True).transpose(1, 2).flatten(2), name + ".output")


def feed_forward(x, name):
    if c["Classic"]:
        return linear(F.gelu(linear(x, name + "up")), name + "down")
    return linear(F.silu(linear(x, name + "swiglu.gate")) * linear(x, name + "swiglu.up"), name + "swiglu.down")


def loss_of(ids, labels):
    with torch.autocast(device, torch.bfloat16, enabled=half):
        x = F.embedding(ids, weights["tokens.weight"])
        if c["Classic"]:
            x = x + weights["places.weight"]
        for layer in (f"layers.{i}." for i in range(c["Layers"])):
            x = x + attention(norm(x, layer + "norm1"), layer + "attention")
            x = x + feed_forward(norm(x, layer + "norm2"), layer)
        return F.cross_entropy(linear(norm(x, "norm"), "tokens").flatten(0, 1), labels.flatten())


if job["Compiled"]:
    loss_of = torch.compile(loss_of, dynamic=False)
groups = [{"params": [w for w in weights.values() if (w.dim() > 1) == decays], "weight_decay": 0.1 * decays} for decays in (True, False)]
solver = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
losses, seconds = [], []
for tokens, rate in zip(job["Batches"], job["Rates"]):
    tokens = torch.tensor(tokens).view(-1, seq + 1)
    start = time.perf_counter()
    tokens = tokens.to(device)
    loss = loss_of(tokens[:, :-1], tokens[:, 1:])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(weights.values(), 1)
    for group in solver.param_groups:
        group["lr"] = rate
    solver.step()
    solver.zero_grad()
    losses.append(loss.item())
    seconds.append(time.perf_counter() - start)
peak = torch.cuda.max_memory_allocated() if device == "cuda" else 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
json.dump({"Losses": losses, "Seconds": seconds, "Peak": peak}, reply)
reply.close()
