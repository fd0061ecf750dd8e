"""VOC 2012 15-1 on ResNet-50: RCIL and MiB as published, and the recommended recipe.

All three continue from RCIL's step 0. Each step's results are saved as soon as it ends, and the
same command resumes an interrupted run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

METHODS = ('rcil', 'mib', 'recommended')


def start_training(method: str, work_dir: Path, options: list[str]) -> subprocess.Popen:
    """Run ``mmcsseg train`` in a process of its own."""
    return subprocess.Popen([
        sys.executable, '-m', 'mmcsseg_cli', 'train', f'mmcsseg::voc/{method}_r50_15-1.py',
        '--work-dir', work_dir / method, '--resume', '--cfg-options', *options,
    ])  # fmt: skip


def main() -> None:
    """Train step 0, then the three methods concurrently, and print their final results."""
    parser = argparse.ArgumentParser(prog='python -m benchmarks.paper', description=__doc__)
    parser.add_argument('voc', type=Path, help='the VOC2012 directory, with the augmented masks')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/paper'))
    parser.add_argument('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE')
    args = parser.parse_args()
    options = [f'data_root={args.voc}', *args.cfg_options]
    step_0 = args.work_dir / 'step_0/rcil/step_0.pth'
    if start_training('rcil', args.work_dir / 'step_0', [*options, 'last_step=0']).wait():
        raise SystemExit('Step 0 failed.')
    processes = [
        start_training(m, args.work_dir, [*options, f'load_from={step_0}']) for m in METHODS
    ]
    print('| Method | Old | New | All | All, by step |\n|---|--:|--:|--:|---|')
    for method, process in zip(METHODS, processes, strict=True):
        if process.wait():
            print(f'| {method} | failed | | | |')
            continue
        steps = json.loads((args.work_dir / method / 'results.json').read_bytes())['steps']
        final = ' | '.join(f'{steps[-1][key]:.1f}' for key in ('old', 'new', 'all'))
        by_step = ', '.join(f'{step["all"]:.1f}' for step in steps)
        print(f'| {method} | {final} | {by_step} |', flush=True)
    sys.exit(any(process.returncode for process in processes))


if __name__ == '__main__':
    main()
