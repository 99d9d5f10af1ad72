"""What a GPU and the compilers on its host can do. Kernels ask here before they take a fast path."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from typing import Any

import torch

HOPPER, ADA, AMPERE, OLDEST_FOR_TRITON = (9, 0), (8, 9), (8, 0), (7, 0)
_TRITON_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def capability(gpu: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(gpu)


def has_grouped_mm(gpu: torch.device) -> bool:
    """PyTorch's own kernel for experts is for Hopper and the Blackwell of data centres."""
    return gpu.type == "cuda" and capability(gpu)[0] in (9, 10)


def has_tma(gpu: torch.device) -> bool:
    """Our tiles for the tensor memory accelerator (TMA) were made for Hopper."""
    return gpu.type == "cuda" and capability(gpu)[0] == 9


def has_fp8_in_blocks(gpu: torch.device) -> bool:
    """cuBLAS has it for Hopper, from CUDA 12.9 on."""
    return capability(gpu)[0] == 9 and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)


def has_fp8(gpu: torch.device) -> bool:
    return capability(gpu) >= ADA


def starts_early(gpu: torch.device) -> bool:
    """Whether a kernel may start before the last one has ended, as `triton_early.py` describes."""
    return gpu.type == "cuda" and capability(gpu) >= HOPPER


@functools.cache
def shared_bytes(gpu: torch.device) -> int:
    """The shared memory that one block may use. Triton's interpreter gets a T4's."""
    chip: Any = torch.cuda.get_device_properties(gpu) if gpu.type == "cuda" else None
    return chip.shared_memory_per_block_optin if chip else 2**16


def is_before_ampere(gpu: torch.device) -> bool:
    """Such a GPU, like the T4 and the V100, has neither instructions for bfloat16 nor flash attention."""
    return gpu.type == "cuda" and capability(gpu) < AMPERE


def emulates(gpu: torch.device, dtype: torch.dtype) -> bool:
    """Whether the GPU only emulates this type. Simple ops and plain matmuls then work, but Triton and the fused
    kernels do not."""
    return dtype == torch.bfloat16 and is_before_ampere(gpu)


def has_triton(gpu: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    """Whether Triton can build kernels of this type. A GPU that this host lacks is taken to be a recent one."""
    if gpu.index is not None and gpu.index >= torch.cuda.device_count():
        return triton_fault() is None
    is_suited = capability(gpu) >= OLDEST_FOR_TRITON and not emulates(gpu, dtype)
    return is_suited and triton_fault() is None


def runs_triton(*operands: torch.Tensor) -> bool:
    first = operands[0]
    is_usual = first.is_cuda and first.dtype in _TRITON_TYPES and all(map(torch.numel, operands))
    return is_usual and has_triton(first.device, first.dtype)


@functools.cache
def triton_fault() -> str | None:
    """Why Triton cannot run here, with the remedy. It builds a Python extension in C to launch each kernel."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install a CUDA build of torch for Linux, which brings it"
    return extension_fault(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc")


@functools.cache
def extension_fault(compiler: str) -> str | None:
    """Why this compiler cannot build a Python extension, with the remedy."""
    if not shutil.which(compiler):
        return f"there is no compiler {compiler}; install one, as with `apt install build-essential`"
    folder = sysconfig.get_path("include")
    if not os.path.isfile(os.path.join(folder, "Python.h")):
        return f"{folder} lacks Python.h; install Python's headers, as with `apt install python3-dev`"
    command = [compiler, "-fsyntax-only", "-I", folder, "-x", "c", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return f"{compiler} cannot compile Python.h; install libc's headers, as with `apt install build-essential`"
    return None
