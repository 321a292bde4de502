"""Trains the GPT of examples/gpt in PyTorch, tuned as its users would: one JSON request in, one reply out."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from training import read_job, time_steps


@dataclass
class GPT:
    weights: dict[str, Tensor]
    layers: int
    heads: int
    classic: bool
    dtype: torch.dtype  # of the products and the residual stream
    cosines: Tensor
    sines: Tensor

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name + ".weight"], self.weights.get(name + ".bias"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        gain = self.weights[name + ".weight"]
        if self.classic:
            return F.layer_norm(x, x.shape[-1:], gain, self.weights[name + ".bias"], 1e-5)
        return F.rms_norm(x, x.shape[-1:], gain, 1e-5)

    def rotary(self, x: Tensor) -> Tensor:
        if self.classic:
            return x
        first, second = x.chunk(2, -1)
        return (x * self.cosines + torch.cat([-second, first], -1) * self.sines).to(x.dtype)

    def attention(self, x: Tensor, name: str) -> Tensor:
        q, k, v = self.linear(x, name + ".qkv").unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        return self.linear(attended.transpose(1, 2).flatten(2), name + ".output")

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        if self.classic:
            return self.linear(F.gelu(self.linear(x, name + "up")), name + "down")
        return self.linear(F.silu(self.linear(x, name + "swiglu.gate")) * self.linear(x, name + "swiglu.up"), name + "swiglu.down")

    def loss(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            x = F.embedding(tokens[:, :-1], self.weights["tokens.weight"])
            if self.classic:
                x = x + self.weights["places.weight"]
            x = x.to(self.dtype)
            for layer in [f"layers.{i}." for i in range(self.layers)]:
                x = x + self.attention(self.norm(x, layer + "norm1"), layer + "attention")
                x = x + self.feed_forward(self.norm(x, layer + "norm2"), layer)
            return F.cross_entropy(self.linear(self.norm(x, "norm"), "tokens").flatten(0, 1), tokens[:, 1:].flatten())


def load_weights(path: str, device: str, pad: bool) -> dict[str, Tensor]:
    """Joins the projections to q, k and v into one, and may pad the vocabulary to a size that suits the products."""
    weights = load_file(path, device=device)
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    if pad:
        table = weights["tokens.weight"]
        weights["tokens.weight"] = F.pad(table, (0, 0, 0, -len(table) % 64))
    return {name: w.clone().requires_grad_() for name, w in weights.items()}


def train() -> None:
    job = read_job()
    config, device = job["Config"], job["Device"]
    weights = load_weights(job["Weights"], device, job["Padded"])
    dim = config["Width"] // config["Heads"]
    frequencies = 10000 ** (-torch.arange(0, dim, 2).double() / dim)
    angles = torch.outer(torch.arange(config["Context"]).double(), frequencies).repeat(1, 2).to(device)
    dtype = getattr(torch, job["Dtype"])
    model = GPT(weights, config["Layers"], config["Heads"], config["Classic"], dtype, angles.cos().float(), angles.sin().float())
    loss_of = torch.compile(model.loss, dynamic=False) if job["Compiled"] else model.loss
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if dtype == torch.bfloat16 else contextlib.nullcontext():
        time_steps(job, loss_of, list(weights.values()))


if __name__ == "__main__":
    train()
