"""Generates greedily with transformers and peft, in float32.

usage: generate.py REQUEST REPLY
The request is a list of jobs, and the reply has the new tokens of each.
"""

import json
import sys
from pathlib import Path

import torch
from models import Job, create, load


def run(job: Job) -> list[int]:
    if job["Create"]:
        create(job)
    prompt = torch.tensor([job["Prompt"]])
    model = load(job)
    model.generation_config.eos_token_id = None
    tokens = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=job["Tokens"],
        do_sample=False,
        repetition_penalty=float(job["Penalty"] or 1),
    )
    new: list[int] = tokens[0, prompt.shape[1] :].tolist()
    return new


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
