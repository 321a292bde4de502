"""Fine-tunes a model with transformers and peft: one JSON request in, one reply out."""

from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from training import Job, read_job, time_steps


def load(job: Job) -> tuple[Any, Any]:
    """Returns the model, and the same with any adapter. Without files of weights, they are random."""
    auto: Any = AutoModelForCausalLM
    if job["Weights"]:
        base = auto.from_pretrained(job["Weights"], dtype=torch.float32)
        return base, PeftModel.from_pretrained(base, job["Weights"] + "/adapter", is_trainable=True)
    rank = job["Rank"]
    with torch.device(job["Device"]):
        base = auto.from_config(AutoConfig.from_pretrained(job["Pretrained"]), dtype=getattr(torch, job["Dtype"] if rank else "float32"))
        return base, get_peft_model(base, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")) if rank else base


def train() -> None:
    job = read_job()
    if job["Liger"]:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    base, model = load(job)
    model.train()

    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(base.lm_head(hidden).flatten(0, 1), targets.flatten())

    head_loss = torch.compile(head, dynamic=False) if job["Compiled"] else head
    if job["Compiled"]:
        for layer in base.model.layers:
            layer.compile(dynamic=False)

    def loss_of(tokens: Tensor) -> Tensor:
        ids, targets = tokens[:, :-1], tokens[:, 1:].contiguous()
        with torch.autocast(job["Device"], torch.bfloat16, enabled=job["Dtype"] == "bfloat16"):
            if job["Liger"]:
                loss: Tensor = model(ids, labels=ids, shift_labels=targets, use_cache=False).loss
                return loss
            return head_loss(base.model(ids, use_cache=False)[0], targets)

    time_steps(job, loss_of, [w for w in model.parameters() if w.requires_grad])


if __name__ == "__main__":
    train()
