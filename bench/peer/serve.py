"""Times workloads on request. Its arguments are the device, the threads and fusegrad's instruction set."""

import importlib.metadata
import importlib.util
import json
import sys
import time
import warnings

import torch

import clocks
import cpu
from protocol import reply
from recipes import Function, Workload, ways_of


def stepper(function: Function, args: list[torch.Tensor]) -> clocks.Step:
    variables = [a for a in args if a.requires_grad]
    y = function(*args)
    upstream = torch.randn_like(y) if variables and y.dim() else None
    del y

    def step() -> None:
        y = function(*args)
        if variables:
            torch.autograd.grad(y, variables, upstream)

    step()
    step()
    return step


def prepare(w: Workload) -> dict[str, clocks.Step]:
    torch.compiler.reset()
    ways, args = ways_of(w)
    steps = {}
    for name, function in ways.items():
        try:
            steps[name] = stepper(function, args)
        except Exception as error:
            # Liger refuses some shapes. Any other way that went missing would flatter fusegrad.
            if not name.startswith("Liger"):
                raise
            print(f"{name} cannot run {w.op} {w.shape}: {error!r:.300}", file=sys.stderr)
    return steps


def introduction(device: str) -> dict[str, str]:
    version = f"PyTorch {torch.__version__}"
    if device == "cpu":
        return {"Version": f"{version} on {cpu.blas()}", "BLAS": cpu.blas()}
    if importlib.util.find_spec("liger_kernel"):
        version += f"; Liger Kernel {importlib.metadata.version('liger_kernel')}"
    return {"Version": version}


def serve(device: str, threads: str, isa: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(threads))
    if device == "cpu":
        cpu.require_vectors(isa)
    clock = clocks.wall_times if device == "cpu" else clocks.device_times
    reply(introduction(device))
    current = None
    steps: dict[str, clocks.Step] = {}
    for line in sys.stdin:
        request = json.loads(line)
        w = Workload(**request["workload"], device=device)
        if w != current:
            steps.clear()
            torch.cuda.empty_cache()
            cpu.release_memory()
            current, steps = w, prepare(w)
        samples = {name: clock(step, request["seconds"]) for name, step in steps.items()}
        if device == "cpu":
            time.sleep(0.25)  # until OpenMP's threads stop spinning
        reply(samples)


if __name__ == "__main__":
    serve(*sys.argv[1:])
