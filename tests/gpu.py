"""`make check-gpu`: all the checks of the CUDA path. It needs no Ray, network or weights.

Without a GPU it is a rehearsal: the kernels run in Triton's interpreter, and the clusters on CPU. Further arguments go
to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]


def main(arguments):
    # Child processes must find Baton even where it is not installed.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", ".")])
    results = {"checks": subprocess.call([*PYTEST, "tests/test_gpu", *arguments]) == 0}
    if ON_GPU:
        # Torch's allocator would hide a stray access within its own large blocks. A graph cannot do without it.
        uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = [
            "compute-sanitizer",
            "--error-exitcode",
            "1",
            *PYTEST,
            "tests/test_gpu/test_ops.py",
            "-k",
            "each_op and not large",
        ]
        results["compute-sanitizer"] = bool(shutil.which(command[0])) and subprocess.call(command, env=uncached) == 0
    place = f"On {torch.cuda.get_device_name()}" if ON_GPU else "A rehearsal, which proves nothing of a GPU"
    print(f"{place}: " + ", ".join(f"{name} {'passed' if passed else 'FAILED'}" for name, passed in results.items()))
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
