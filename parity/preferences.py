"""Takes the losses of TRL's own trainers, and their gradients, for log-probabilities that are given.

usage: preferences.py REQUEST REPLY
The trainers are built on a tiny model, whose results are then replaced.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from trl.experimental.gkd import GKDTrainer

Job = dict[str, Any]


def settings(job: Job) -> dict[str, Any]:
    return {"output_dir": job["Model"], "use_cpu": True, "bf16": False, "report_to": [], **job["Settings"]}


def tiny_model(job: Job) -> Any:
    model = AutoModelForCausalLM.from_pretrained(job["Model"])
    model.save_pretrained(job["Model"])  # which names the architecture, for a trainer that loads a reference
    return model


def giving(log_probs: torch.Tensor) -> Any:
    zeros = torch.zeros_like(log_probs)
    return lambda **_: SimpleNamespace(log_probs=log_probs, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())


def dpo(job: Job, policy: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor) -> Any:
    data = Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]})
    trainer: Any = DPOTrainer(tiny_model(job), tiny_model(job), DPOConfig(**settings(job)), train_dataset=data)
    trainer.ref_model = giving(reference * mask)
    padded = torch.nn.functional.pad(mask.long(), (1, 0))
    return trainer._compute_loss(giving(policy * mask), {"input_ids": padded, "attention_mask": padded, "completion_mask": padded}, False)


def grpo(job: Job, policy: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor) -> Any:
    args = GRPOConfig(max_completion_length=mask.shape[1], **settings(job))
    trainer: Any = GRPOTrainer(tiny_model(job), lambda **_: [], args, Dataset.from_dict({"prompt": ["a"]}))
    trainer.model.eval()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (policy, torch.zeros_like(policy), None)
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs |= {"ref_per_token_logps": reference, "advantages": torch.tensor(job["Advantages"]), "num_items_in_batch": mask.sum()}
    return trainer._compute_loss(None, inputs | {"old_per_token_logps": torch.tensor(job["Old"])})


def divergence(job: Job, student: torch.Tensor, teacher: torch.Tensor, _: torch.Tensor) -> Any:
    return GKDTrainer.generalized_jsd_loss(student, teacher, **job["Settings"])


def run(job: Job) -> list[float]:
    """Returns the loss, and then its gradient."""
    policy = torch.tensor(job["Policy"], requires_grad=True)
    loss_of = {"dpo": dpo, "grpo": grpo, "divergence": divergence}[job["Loss"]]
    loss = loss_of(job, policy, torch.tensor(job["Reference"]), torch.tensor(job["Mask"], dtype=torch.float32))
    return [loss.item(), *torch.autograd.grad(loss, policy)[0].flatten().tolist()]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
