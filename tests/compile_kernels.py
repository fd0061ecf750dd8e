"""Compiles each kernel for sm_90, with the arguments that its launcher really passes. No GPU runs."""

from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from mmcsseg.ops import PixelTargets, pixel_loss_kernel, pooled_cube_kernel


def compile_only(kernel, *args, grid, warmup, num_warps=4, num_stages=3, **constants):
    signature = {
        name: mangle_type(value) for name, value in zip(kernel.arg_names, args, strict=False)
    }
    source = ASTSource(kernel, signature | dict.fromkeys(constants, 'constexpr'), constants)
    binary = triton.compile(
        source, GPUTarget('cuda', 90, 32), {'num_warps': num_warps, 'num_stages': num_stages}
    )
    assert binary.asm['cubin']
    print(
        kernel.__name__, f'sm_{binary.metadata.target.arch}', binary.metadata.shared, 'bytes shared'
    )


JITFunction.run = compile_only
for dtype, num_old, num_new in [
    (torch.bfloat16, 101, 10),
    (torch.float16, 16, 1),
]:
    x = torch.zeros(2, num_old + num_new, 32, 32, dtype=dtype)
    # The launcher selects bfloat16 products for CUDA tensors only.
    with patch.object(torch.Tensor, 'is_cuda', True):
        pooled_cube_kernel.evaluate(x, True, x, 1.0, 1.0)
    labels = torch.zeros(2, 512, 512, dtype=torch.uint8)
    teacher = x[:, :num_old]
    pixel_loss_kernel.evaluate(x, True, PixelTargets((512, 512), num_old, labels, teacher=teacher))
