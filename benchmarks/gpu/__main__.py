"""Prints each figure as soon as it has it, and then the table."""

import argparse
import gc
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import served, steps, transfer, yardsticks
from benchmarks.gpu.subject import ON_GPU, ROWS, describe_model, write_config

IPC_GOAL = 500


def main(folder: Path, *, with_transformers: bool) -> None:
    limits = yardsticks.limits()
    print(f"Memory: {limits['memory_bytes_per_s'] / 1e9:,.0f} GB/s. Products: {limits['flops'] / 1e12:.3g} TFLOP/s.")
    moved, ours, theirs = transfer.gigabytes_per_s(), {}, {}
    for quantization in (None, "fp8"):
        _let_go_of_memory()
        with served.serving(folder, quantization) as url:
            for row in (row for row in ROWS if row.quantization == quantization):
                ours[row] = served.measure(url, row.load)
                print(f"{row.name}: {ours[row]:,.1f}", flush=True)
    if with_transformers:
        peer = yardsticks.Transformers(folder)
        theirs = {row: f"{peer.measure(row.load):,.1f}" for row in ROWS if not row.quantization}

    print("\n| Load | Baton | Goal on an H100 | Roofline | transformers |\n|---|---|---|---|---|")
    for row in ROWS:
        roofline = yardsticks.roofline(row, limits)
        print(f"| {row.name} | {ours[row]:,.1f} | {row.goal:,} | {roofline:,.1f} | {theirs.get(row, '')} |")
    print(f"| KV between processes, GB/s | {moved:,.1f} | {IPC_GOAL} | {limits['memory_bytes_per_s'] / 2e9:,.1f} | |")


def _let_go_of_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest part")
    parser.add_argument("--profile", choices=["bfloat16", "fp8"], help="show where the steps' time goes instead")
    options = parser.parse_args()
    print(f"On {torch.cuda.get_device_name()}." if ON_GPU else "A rehearsal on CPU, whose figures mean nothing.")
    with tempfile.TemporaryDirectory() as name:
        describe_model(folder := Path(name))
        if options.profile:
            weights = None if options.profile == "bfloat16" else options.profile
            steps.profile(write_config(folder, weights), [row for row in ROWS if row.quantization == weights])
        else:
            main(folder, with_transformers=not options.no_transformers)
