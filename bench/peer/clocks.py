"""Times a step for about some seconds, and at least once."""

import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], None]


def wall_times(step: Step, seconds: float) -> list[float]:
    samples: list[float] = []
    begun = time.perf_counter()
    while not samples or time.perf_counter() - begun < seconds:
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return samples


def device_times(step: Step, seconds: float) -> list[float]:
    """Gives the time for which each step kept the GPU busy, so neither Python nor a wait counts.

    As for fusegrad, a large fill goes before each step. Here it also marks where the step begins.
    """
    filler = torch.empty(1 << 30, dtype=torch.int8, device="cuda")

    def marked_step() -> None:
        filler.fill_(1)
        step()
        torch.cuda.synchronize()

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        steps = len(wall_times(marked_step, seconds))
    events = [e for e in trace.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    samples: list[float] = []
    busy_until = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        if "FillFunctor<signed char>" in event.name():
            samples.append(0)
        elif samples:
            samples[-1] += max(event.end_ns() - max(event.start_ns(), busy_until), 0) / 1e9
            busy_until = max(busy_until, event.end_ns())
    # The profiler may miss the start of its first step.
    if not steps - 1 <= len(samples) <= steps or 0 in samples:
        raise RuntimeError(f"the profiler saw {sum(map(bool, samples))} of {steps} steps")
    return samples
