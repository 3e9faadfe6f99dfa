"""Compiles for an H100, in place of launching it, each kernel that a prefill and a decode step call."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.test_worker_engine.forward import CPU, GPT_OSS, PLAIN, load, sizes_of
from worker_engine.batch import Stretch
from worker_engine.ops.cuda.ops import CudaOps
from worker_engine.ops.step import Step

SHARED_MEMORY_BYTES = 227 << 10


def compile_instead(kernel, *args, grid, warmup, num_warps=4, **constants):
    constants |= {name: None for name, arg in zip(kernel.arg_names, args, strict=False) if arg is None}
    signature = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False)) | dict.fromkeys(
        constants, "constexpr"
    )
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY_BYTES
    print(kernel.__name__)


def hear(ops):
    width = 12 * ops.spec.head_dim
    attend = ops.compile(lambda step: ops.attend(ops.store(ops.features(width, step), 0, step), 0, step, causal=False))
    attend(Step.whole(torch.zeros(2, width), 16))


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    wide = replace(PLAIN, layers=1, heads=8, head_dim=128, qk_norm=True)
    for spec, sizes in (
        (wide, sizes_of(torch.bfloat16)),
        (replace(wide, head_dim=64, stored_as="int8"), sizes_of()),
        (replace(wide, stored_as="fp8"), sizes_of(torch.bfloat16, kv_dtype=torch.float8_e4m3fn)),
        (replace(GPT_OSS, layers=1, head_dim=64), sizes_of(torch.bfloat16)),
    ):
        ops = CudaOps(spec, sizes, CPU)
        forward = ops.compile(load(ops))
        for count in (1, 17):
            forward(Step.of([Stretch([0] * count, 0, [[0, 1]], 1)], 16))
        if spec is wide:
            hear(ops)
