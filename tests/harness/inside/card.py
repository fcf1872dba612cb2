"""Prints what gpu_check.py reports about the machine, as JSON. It runs where the tests' kernels do."""

import importlib
import json
import sys
from importlib import metadata

PACKAGES = "torch triton cupy-cuda13x cupy-cuda12x numba-cuda cuda-bindings ipython ipykernel pytest".split()


def look(facts: dict[str, str], modules: list[str], must_compute: bool) -> str:
    """Fill in the facts, and return what stands in the way of the check."""
    for package in PACKAGES:
        for found in metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            return f"{module} cannot be imported ({error}). Are its packages for this Python?"

    import pynvml
    import torch

    facts["torch"] = f"{torch.__version__}, CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        return (
            "torch finds no GPU. `python -m gpucells doctor` says why, and --stand-in rehearses without one."
        )
    card = torch.cuda.get_device_properties(0)
    facts["card"] = (
        f"{card.name}, {card.total_memory >> 20} MiB, {card.multi_processor_count} multiprocessors, "
        f"compute capability {card.major}.{card.minor} (1 of {torch.cuda.device_count()})"
    )
    pynvml.nvmlInit()
    facts["driver"] = pynvml.nvmlSystemGetDriverVersion()
    facts["free memory"] = f"{torch.cuda.mem_get_info()[0] >> 20} MiB"
    if must_compute and torch.arange(1000, device="cuda").sum().item() != 499500:
        return "This device does no arithmetic, so it is no GPU. Use --stand-in to rehearse."
    return ""


if __name__ == "__main__":
    facts: dict[str, str] = {}
    try:
        problem = look(facts, sys.argv[2:], must_compute=sys.argv[1] == "real")
    except Exception as error:
        problem = f"The GPU cannot be used: {type(error).__name__}: {error}"
    print(json.dumps([facts, problem]))
