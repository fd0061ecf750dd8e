"""Prints the table of docs/speed.md for this machine, on its GPU if it has one."""

import argparse
import platform
from functools import partial
from pathlib import Path

import torch

from mmcsseg.ops.backend import use_kernel

from . import adaptation, annotations, iteration, losses, methods, parts, predictor, scale, tools
from .measure import DEVICE, HEADER, ON_GPU

SYNTHETIC_GROUPS = {
    'cube': losses.benchmark_pooled_cube,
    'pixel': losses.benchmark_pixel_loss,
    'iteration': iteration.benchmark_iteration,
    'boundary': iteration.benchmark_step_transition,
    'cube-shapes': losses.benchmark_spatial_shapes,
    'iteration-shapes': iteration.benchmark_iteration_shapes,
    'struct-token': parts.benchmark_struct_token,
    'body-edge': parts.benchmark_body_edge,
    'methods': methods.benchmark_methods,
    'plop': methods.benchmark_plop,
    'score-fusion': methods.benchmark_score_fusion,
    'adaptation': adaptation.benchmark_self_adaptation,
    'san': adaptation.benchmark_san,
    'predictor': predictor.benchmark_predictor,
    'scan': scale.benchmark_mask_scan,
    'coco': annotations.benchmark_coco_loading,
    'steps': scale.benchmark_many_steps,
}
VOC_GROUPS = {
    'files': tools.benchmark_training_from_files,
    'loading': tools.benchmark_data_loading,
    'test': tools.benchmark_evaluation,
    'curve': tools.compare_loss_curves,
}


def main() -> None:
    """Run the groups that the command line names."""
    parser = argparse.ArgumentParser(prog='python -m benchmarks', description=__doc__)
    parser.add_argument('--only', nargs='+', choices=[*SYNTHETIC_GROUPS, *VOC_GROUPS])
    parser.add_argument(
        '--voc', type=Path, help=f'the VOC2007 directory, for {", ".join(VOC_GROUPS)}'
    )
    args = parser.parse_args()
    groups = SYNTHETIC_GROUPS | {
        name: partial(f, args.voc) for name, f in VOC_GROUPS.items() if args.voc
    }
    if missing := set(args.only or ()) - groups.keys():
        parser.error(f'{min(missing)} needs --voc')

    torch.backends.cudnn.benchmark = True
    device = (
        torch.cuda.get_device_name()
        if ON_GPU
        else f'{platform.machine()}, {torch.get_num_threads()} threads'
    )
    kernels = 'Triton kernels' if use_kernel(torch.ones(1, device=DEVICE)) else 'PyTorch fallback'
    print(f'{device}; torch {torch.__version__}; {kernels}\n\n{HEADER}')
    for name in args.only or groups:
        for line in groups[name]():
            print(line, flush=True)


if __name__ == '__main__':
    main()
