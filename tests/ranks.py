"""Runs a test module's functions in each rank of a process group, on this machine alone."""

import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed


def ranks_on(device):
    return 2 if device == "cpu" else min(torch.cuda.device_count(), 2)


def environment(device):
    settings = {"OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""
    return os.environ | settings


def on_ranks(ranks, device, folder, *checks):
    """Each check gets the device and a new folder. They share one group, which is slow to start.
    Returns what the ranks printed."""
    names = [checks[0].__module__, *(check.__name__ for check in checks)]
    logs, processes = [folder / f"rank{rank}.log" for rank in range(ranks)], []
    try:
        for rank, path in enumerate(logs):
            command = [sys.executable, __file__, str(rank), str(ranks), device, folder, *names]
            with path.open("w") as log:
                processes.append(
                    subprocess.Popen(command, env=environment(device), stdout=log, stderr=log)
                )
        codes = [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outputs = [path.read_text() for path in logs]
    assert not any(codes), "\n".join(output[-3000:] for output in outputs)
    return "".join(outputs)


def main(rank, ranks, device, folder, module, *names):
    module = importlib.import_module(module)
    if device == "cuda":
        torch.cuda.set_device(int(rank))
    distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=distributed.FileStore(f"{folder}/store", int(ranks)),
        rank=int(rank),
        world_size=int(ranks),
        timeout=datetime.timedelta(seconds=240),
    )
    for name in names:
        getattr(module, name)(device, Path(folder, name))
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
