"""Trains a LoRA adapter with transformers and peft: one JSON request in, one reply out."""

from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM

from training import read_job, time_steps


def train() -> None:
    job = read_job()
    base: Any = AutoModelForCausalLM.from_pretrained(job["Weights"], dtype=torch.float32)
    model = PeftModel.from_pretrained(base, job["Weights"] + "/adapter", is_trainable=True).train()

    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(base.lm_head(hidden).flatten(0, 1), targets.flatten())

    head_loss = torch.compile(head, dynamic=False) if job["Compiled"] else head
    if job["Compiled"]:
        for layer in base.model.layers:
            layer.compile(dynamic=False)

    def loss_of(tokens: Tensor) -> Tensor:
        return head_loss(base.model(tokens[:, :-1], use_cache=False)[0], tokens[:, 1:])

    time_steps(job, loss_of, [w for w in model.parameters() if w.requires_grad])


if __name__ == "__main__":
    train()
