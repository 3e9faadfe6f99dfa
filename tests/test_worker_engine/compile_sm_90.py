"""Compiles for an H100, in place of launching it, each kernel that a prefill and a decode step call."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.test_worker_engine.forward import CPU, PLAIN, load, sizes_of
from worker_engine.batch import Stretch
from worker_engine.ops.cuda.ops import CudaOps
from worker_engine.ops.step import Sight, Step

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


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    for dtype, head_dim in ((torch.bfloat16, 128), (torch.float32, 64)):
        ops = CudaOps(replace(PLAIN, layers=1, heads=8, head_dim=head_dim, qk_norm=True), sizes_of(dtype), CPU)
        forward = ops.compile(load(ops))
        for count in (1, 16):
            forward(Step.of([Stretch([0] * count, 0, [0], 1)], 16))
        sight = Sight.of([(2, 20, [0, 1])])
        hear = ops.compile(
            lambda step, ops=ops: ops.attend(
                ops.store(ops.features(12 * ops.spec.head_dim, step), 0, step), 0, step, causal=False
            )
        )
        hear(Step.of([Stretch([-1, -2], 0, [0], 0)], 16)._replace(across=sight, features=torch.zeros(2, 12 * head_dim)))
