"""Runs models in transformers and peft, in float32.

usage: models.py REQUEST REPLY
The request is a list of jobs, and the reply has a result for each.
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

Job = dict[str, Any]


def create(job: Job) -> None:
    """Saves a random model of the folder's configuration over it, and a random adapter if the job has settings for one."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["Model"]), dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    model.save_pretrained(job["Model"], max_shard_size=job["ShardBytes"] or "1GB", save_original_format=not job["Stacked"])
    if job["LoRA"]:
        settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **job["LoRA"])
        peft.get_peft_model(model, settings).save_pretrained(job["Adapter"])


def load(job: Job) -> Any:
    model: Any
    model, notes = AutoModelForCausalLM.from_pretrained(job["Model"], dtype=torch.float32, output_loading_info=True)
    lacking = [name for name in notes["missing_keys"] if "language_model" in name or model.config.model_type != "gemma3"]
    assert not lacking and not notes["unexpected_keys"], notes
    if job["Adapter"]:
        model = peft.PeftModel.from_pretrained(model, job["Adapter"], is_trainable=True)
    return model.eval()


def run(job: Job) -> dict[str, Any]:
    if job["Create"]:
        create(job)
    model = load(job)
    ids, targets = torch.tensor(job["IDs"]), torch.tensor(job["Targets"])
    trained = {name.replace(".default", ""): weight for name, weight in model.named_parameters() if weight.requires_grad}
    solver = torch.optim.AdamW(trained.values(), job["Rate"])
    losses, result = [], {}
    for step in range(max(job["Steps"], 1)):
        with torch.set_grad_enabled(job["Details"] or job["Steps"] > 0):
            logits = model(input_ids=ids, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        losses.append(loss.item())
        if loss.requires_grad:
            solver.zero_grad()
            loss.backward()
        if job["Details"] and step == 0:
            result["Logits"] = logits.flatten().tolist()
            result["Gradients"] = {name: w.grad.flatten().tolist() for name, w in trained.items() if w.grad is not None}
        solver.step()
    return {"Losses": losses, **result}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
