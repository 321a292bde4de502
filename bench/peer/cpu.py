"""Makes sure that PyTorch on the CPU uses the instructions that fusegrad does."""

import ctypes
import sys

import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

VECTOR_BITS = {"neon": 128, "avx2": 256, "avx512": 512}


def require_vectors(isa: str) -> None:
    """Exits unless both eager and compiled code use the vectors of isa."""
    isa = "avx512" if isa == "amx" else isa
    compiled = pick_vec_isa()
    if not compiled:
        sys.exit(
            "Inductor's probe finds no vector instructions, so torch.compile would make scalar code. With conda-forge's "
            f"PyTorch, set LD_PRELOAD={sys.prefix}/lib/libsleef.so, and TORCHINDUCTOR_CACHE_DIR to an empty folder."
        )
    if compiled.bit_width() != VECTOR_BITS.get(isa, compiled.bit_width()):
        sys.exit(f"fusegrad uses {isa}, and torch.compile {compiled}")
    eager = torch.backends.cpu.get_cpu_capability().lower()
    if isa.startswith("avx") and eager != isa:
        sys.exit(f"fusegrad uses {isa}, and eager PyTorch {eager}")


def release_memory() -> None:
    """Returns what malloc keeps warm, which over many workloads would fill the machine."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def blas() -> str:
    """Names the library that does PyTorch's products."""
    if torch.backends.mkl.is_available():
        return "MKL"
    with open("/proc/self/maps") as maps:
        return "OpenBLAS" if "openblas" in maps.read() else "another BLAS"
