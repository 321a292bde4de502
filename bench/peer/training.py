"""Times the training steps of a job, with the solver that fusegrad's side has."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cpu
from protocol import reply

Job = dict[str, Any]


def read_job() -> Job:
    job: Job = json.load(sys.stdin)
    torch.set_num_threads(job["Threads"])
    if job["Device"] == "cpu":
        cpu.require_vectors(job["ISA"])
    return job


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    with open("/proc/self/status") as status:
        return 1024 * int(status.read().split("VmHWM:")[1].split()[0])


def time_steps(job: Job, loss_of: Callable[[Tensor], Tensor], weights: list[Tensor]) -> None:
    """loss_of takes rows that have one more token than the context."""
    device = job["Device"]
    groups = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": 0.1},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0},
    ]
    solver = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    batches = torch.tensor(job["Batches"], device=device).unflatten(1, (-1, job["Config"]["Context"] + 1))
    wait = getattr(torch, device).synchronize
    losses = []
    for step, rate in enumerate(job["Rates"]):
        if step == job["WarmUp"]:
            wait()
            start = time.perf_counter()
        loss = loss_of(batches[step])
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1)
        for group in solver.param_groups:
            group["lr"] = rate
        solver.step()
        solver.zero_grad()
        losses.append(loss.detach())
    wait()
    seconds = (time.perf_counter() - start) / (len(losses) - job["WarmUp"])
    blas = cpu.blas() if device == "cpu" else ""
    reply({"Losses": torch.stack(losses).tolist(), "Seconds": seconds, "Peak": peak_bytes(device), "BLAS": blas})
