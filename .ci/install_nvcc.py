"""Installs nvcc from NVIDIA's wheels as FOLDER/bin/nvcc, for a machine with no CUDA toolkit."""

import subprocess
import sys
from pathlib import Path

TOOLKIT = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"

folder = Path(sys.argv[1]).absolute()
subprocess.run([sys.executable, "-m", "pip", "install", "--target", folder, TOOLKIT], check=True)
toolkit = folder / "nvidia" / "cu13"
(toolkit / "lib64").symlink_to("lib")  # where nvcc looks for the runtime
# nvcc finds the rest of the toolkit from the path that it is called by, so a link would not do.
nvcc = folder / "bin" / "nvcc"
nvcc.parent.mkdir(exist_ok=True)
nvcc.write_text(f'#!/bin/sh\nexec "{toolkit}/bin/nvcc" "$@"\n', "utf-8")
nvcc.chmod(0o755)
