"""The ``mmcsseg`` command. It is outside the package so that ``--help`` does not import torch."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

_LOCAL_RANK_FLAGS = '--local_rank --local-rank'
_SHARED_FLAGS: dict[str, dict[str, Any]] = {
    '--import': dict(
        dest='imports',
        action='append',
        metavar='MODULE',
        help='a module that registers your own parts',
    ),
    '--cfg-options': dict(
        nargs='+', action='extend', default=[], metavar='KEY=VALUE', help='config overrides'
    ),
    '--work-dir': dict(metavar='D', help='the output directory; default: work_dirs/<name>'),
    '--config': dict(metavar='FILE.py', help='the config of an mmseg checkpoint'),
    '--device': dict(help='cpu, cuda or cuda:N; default: cuda if it is available, else cpu'),
    '--amp': dict(action='store_true', help='run the networks in half precision'),
    '--launcher': dict(choices=['none', 'pytorch', 'slurm', 'mpi'], default='none'),
    _LOCAL_RANK_FLAGS: dict(type=int, default=0, help=argparse.SUPPRESS),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = build_parser().parse_args(argv)
    _check_arguments(args)
    os.environ.setdefault('LOCAL_RANK', str(getattr(args, 'local_rank', 0)))
    # Huge pages avoid most page faults of a CPU run. torch reads this once.
    os.environ.setdefault('THP_MEM_ALLOC_ENABLE', '1')
    try:
        import mmcsseg

        sys.path.append(os.getcwd())
        for module in args.imports:
            importlib.import_module(module)
    except ImportError as error:
        return _print_errors(error)
    try:
        return args.run(mmcsseg.apis, args) or 0
    except (mmcsseg.InputError, mmcsseg.engine.DivergedError, OSError) as error:
        return _print_errors(error)
    except KeyboardInterrupt as interruption:
        _print_errors(str(interruption) or 'Stopped.')
        return getattr(interruption, 'exit_status', 130)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    description = 'Segmentation models that keep learning.'
    parser = argparse.ArgumentParser(prog='mmcsseg', description=description)
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')

    def add_command(run: Callable[..., int | None], *shared_flags: str) -> Callable[..., object]:
        """Add the command that ``run`` implements, and return its ``add_argument``."""
        name = run.__name__.removeprefix('_run_')
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run, parser=command, imports=[])
        for flag in ('--import', *shared_flags):
            command.add_argument(*flag.split(), **_SHARED_FLAGS[flag])
        if name in ('test', 'inspect', 'learn'):
            _add_dataset_flags(command, required=name == 'learn')
        return command.add_argument

    add = add_command(_run_demo, '--device')
    add('--work-dir', default='work_dirs/demo', help='default: %(default)s')

    runner_flags = ('--work-dir', '--cfg-options', '--device', '--launcher', _LOCAL_RANK_FLAGS)
    add = add_command(_run_train, *runner_flags, '--amp')
    add('config')
    add('--resume', action='store_true', help='continue the run in the work directory')

    add = add_command(_run_test, *runner_flags)
    add('--config', **_SHARED_FLAGS['--config'], dest='model_config')
    add('config', nargs='?', help='omit to evaluate on a directory')
    add('checkpoint')
    add('--out', metavar='D', help='a directory for the predicted masks')
    add('--show-dir', metavar='D', help='a directory for visualizations of them')
    add('--tta', action='store_true', help="average over the config's tta_pipeline")

    add = add_command(_run_compare, '--cfg-options', '--device')
    add('configs', nargs='+', metavar='CONFIG', help='one for each method')
    add('--seeds', nargs='+', type=int, metavar='N', help="default: each config's")
    help_text = 'default, shuffle:N, or classes such as 3,1,2'
    add('--orders', nargs='+', default=['default'], metavar='ORDER', help=help_text)
    add('--own-step-0', action='store_true', help='train step 0 for each seed')
    add('--work-dir', metavar='D', default='work_dirs/comparison', help='default: %(default)s')

    add = add_command(_run_inspect, '--cfg-options')
    add('config', nargs='?', help='omit to inspect a directory')

    add = add_command(_run_learn, '--config', '--cfg-options', '--device')
    add('--out', required=True, metavar='NEW.pth', help='the checkpoint to write')
    add('--from', dest='start', metavar='OLD.pth', help='a checkpoint whose classes to keep')
    add('--backbone', metavar='NAME', help='a timm model; default: DINOv2-small')
    add('--weights', metavar='FILE', help="the backbone's weights, in place of the download")
    add('--size', type=int, help='the shorter side to scale images to; default: 378')

    add = add_command(_run_predict, '--config', '--device', '--amp')
    add('checkpoint')
    add('images', nargs='+', metavar='IMAGE_OR_DIRECTORY')
    add('--out', required=True, metavar='D', help='the directory for <stem>.png')
    add('--overlays', action='store_true', help='also draw the masks on the images')
    help_text = 'adapt to each image: san, views, full, fast or published, and any options'
    add('--adapt', nargs='+', metavar=('LEVEL', 'KEY=VALUE'), help=help_text)

    add = add_command(_run_adapt, '--work-dir', '--cfg-options', '--device')
    add('config', help='with domains and a protocol')
    add('checkpoint')
    add('--tune-on', metavar='DOMAIN', help="default: the config's")
    add('--targets', nargs='+', metavar='DOMAIN', help="default: the config's")

    add = add_command(_run_report)
    add('work_dirs', nargs='+', metavar='WORK_DIR')
    add('--out', metavar='FILE.html', help='default: report.html in the first WORK_DIR')

    add = add_command(_run_export, '--config')
    add('checkpoint')
    add('--out', required=True, metavar='D', help='the output directory')
    add('--onnx', action='store_true', help='also write model.onnx')

    add = add_command(_run_edit, '--config')
    add('checkpoint')
    add('--rename', action='append', default=[], metavar='OLD=NEW', help='may be repeated')
    help_text = 'a class whose pixels become background; may be repeated'
    add('--remove', action='append', default=[], metavar='NAME', help=help_text)
    add('--out', required=True, metavar='NEW.pth', help='the checkpoint to write')

    add = add_command(_run_draw, '--config', '--device')
    add('checkpoint')
    add('image')
    add('--out', required=True, metavar='FILE.png')

    add = add_command(_run_convert)
    add('released', metavar='RELEASED.pth')
    add('--out', required=True, metavar='D', help='the output directory')
    add('--normalisation', choices=['imagenet', 'half'], help="default: the checkpoint's own")
    return parser


def _add_dataset_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group('a dataset given as directories').add_argument
    add('--images', required=required, metavar='D')
    help_text = 'a directory of masks, or a COCO, LabelMe, YOLO, CVAT or Roboflow export'
    add('--masks', required=required, metavar='PATH', help=help_text)
    help_text = 'as in "0=background,1=road,#ff0000=crack"; default: the classes that --masks names'
    add('--classes', nargs='+', metavar='VALUE=NAME,...', help=help_text)
    add('--split', metavar='FILE', help='the images to use, one per line')
    add('--ignore', metavar='VALUE', help='default: 255, unless --classes names it')
    help_text = 'the meaning of unnamed values; unlabelled means any old class'
    add('--others', choices=['background', 'unlabelled', 'ignore'], help=help_text)
    add('--mask-suffix', metavar='TEXT', help="the end of the masks' stems; default: inferred")
    add('--line-width', type=int, metavar='PIXELS', help='of LabelMe lines; default: 10')


def _check_arguments(args: argparse.Namespace) -> None:
    if args.command in ('test', 'inspect'):
        required = (args.images, args.masks)
        has_directory = any((*required, args.classes, *_get_dataset_options(args)))
        if has_directory if args.config else not all(required):
            args.parser.error('give either a config, or --images and --masks')
        for name in ('cfg_options', 'launcher', 'out', 'show_dir', 'tta') if has_directory else ():
            if getattr(args, name, None) != args.parser.get_default(name):
                args.parser.error(f'--{name.replace("_", "-")} goes with a config')
    if args.command == 'test' and args.config and args.model_config:
        args.parser.error('--config goes with --images and --masks')
    if invalid := [item for item in getattr(args, 'rename', ()) if '=' not in item]:
        args.parser.error(f'--rename takes OLD=NEW, not {invalid[0]!r}')
    options = getattr(args, 'cfg_options', ())
    if invalid := [option for option in options if '=' not in option]:
        args.parser.error(f'--cfg-options takes KEY=VALUE, not {invalid[0]!r}')
    if invalid := [option for option in options if re.search(r'=\[?(dict\(|\{)', option)]:
        args.parser.error(f'--cfg-options takes no dict, as in {invalid[0]!r}: write KEY.type=NAME')
    if invalid := [item for item in (getattr(args, 'adapt', None) or ())[1:] if '=' not in item]:
        args.parser.error(f'--adapt takes a level and then KEY=VALUE, not {invalid[0]!r}')


def _run_demo(apis: Any, args: argparse.Namespace) -> None:
    """Train RCIL and fine-tuning on synthetic images."""
    print(apis.demo(args.work_dir, device=args.device))


def _run_train(apis: Any, args: argparse.Namespace) -> None:
    """Train, evaluate and save every step of a config."""
    keywords = _get_keywords(args, 'resume', 'amp', 'launcher')
    apis.train(args.config, args.work_dir, **keywords)


def _run_test(apis: Any, args: argparse.Namespace) -> None:
    """Evaluate a checkpoint on a config's test data, or on a directory."""
    if args.config:
        keywords = _get_keywords(args, 'launcher', 'out', 'show_dir', 'tta')
        apis.test(args.config, args.checkpoint, args.work_dir, **keywords)
    else:
        data = _build_folder(apis, args)
        apis.test_folder(
            args.checkpoint, data, args.work_dir, config=args.model_config, device=args.device
        )


def _run_compare(apis: Any, args: argparse.Namespace) -> int:
    """Train several methods, class orders and seeds, and write one table."""
    keywords = _get_keywords(args, 'seeds', 'orders', 'own_step_0')
    result = apis.compare(args.configs, args.work_dir, **keywords)
    print(result)
    return _print_errors(*result.failures.values())


def _run_inspect(apis: Any, args: argparse.Namespace) -> int:
    """Count the classes in a config's steps or a directory, and list every problem."""
    result = apis.inspect(args.config or _build_folder(apis, args), **_get_keywords(args))
    print(result)
    return 1 if result.problems else 0


def _run_learn(apis: Any, args: argparse.Namespace) -> None:
    """Learn the classes of a directory, from scratch or on top of a checkpoint."""
    keywords = _get_keywords(args, 'start', 'config', 'backbone', 'weights', 'size')
    _print_classes(args.out, apis.learn(_build_folder(apis, args), args.out, **keywords))


def _run_edit(apis: Any, args: argparse.Namespace) -> None:
    """Rename or remove classes of a checkpoint."""
    rename = dict(item.split('=', 1) for item in args.rename)
    if len(rename) < len(args.rename):
        args.parser.error('--rename names a class twice')
    keywords = _get_keywords(args, 'remove', 'config')
    _print_classes(args.out, apis.edit(args.checkpoint, args.out, rename=rename, **keywords))


def _run_predict(apis: Any, args: argparse.Namespace) -> int:
    """Write a mask for each image."""
    adapt = args.adapt and {'level': args.adapt[0], **_parse_options(args, args.adapt[1:])}
    keywords = _get_keywords(args, 'overlays', 'amp', 'config')
    result = apis.predict(args.checkpoint, args.images, args.out, adapt=adapt, **keywords)
    exit_status = _print_errors(*result.failures.values())
    mapping_note = ' classes.json there names their values.' if result.masks else ''
    print(f'Masks written to {args.out}: {len(result.masks)}.{mapping_note}')
    return exit_status


def _run_adapt(apis: Any, args: argparse.Namespace) -> None:
    """Tune the adaptation options on one domain, and evaluate a checkpoint on others."""
    keywords = _get_keywords(args, 'tune_on', 'targets')
    print(apis.adapt(args.config, args.checkpoint, args.work_dir, **keywords))


def _run_report(apis: Any, args: argparse.Namespace) -> None:
    """Write one HTML page on one or several runs."""
    print(apis.report(args.work_dirs, args.out))


def _run_export(apis: Any, args: argparse.Namespace) -> None:
    """Write a model that runs without mmcsseg."""
    result = apis.export(args.checkpoint, args.out, onnx=args.onnx, config=args.config)
    print(*result.files, *result.notes, sep='\n')


def _run_draw(apis: Any, args: argparse.Namespace) -> None:
    """Draw the body, edge and flow that a body/edge neck finds in an image."""
    print(apis.draw(args.checkpoint, args.image, args.out, args.config, args.device))


def _run_convert(apis: Any, args: argparse.Namespace) -> None:
    """Turn a released StructToken checkpoint into a model and a config."""
    print(*apis.convert(args.released, args.out, args.normalisation), sep='\n')


def _build_folder(apis: Any, args: argparse.Namespace) -> Any:
    # An unquoted list with spaces arrives as several arguments.
    classes = args.classes and ' '.join(args.classes)
    return apis.Folder(args.images, args.masks, classes, *_get_dataset_options(args))


def _get_dataset_options(args: argparse.Namespace) -> tuple:
    return args.split, args.ignore, args.others, args.mask_suffix, args.line_width


def _get_keywords(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the arguments ``names``, and ``device`` and ``options`` if the command has them."""
    keywords = {name: value for name, value in vars(args).items() if name in (*names, 'device')}
    if 'cfg_options' in args:
        keywords['options'] = _parse_options(args, args.cfg_options)
    return keywords


def _parse_options(args: argparse.Namespace, assignments: Sequence[str]) -> dict[str, Any]:
    from mmengine.config import DictAction

    parsed = argparse.Namespace()
    DictAction([], 'options')(args.parser, parsed, assignments)
    return parsed.options


def _print_classes(checkpoint: str, values: dict[str, int]) -> None:
    print(f'{checkpoint} predicts {",".join(f"{value}={name}" for name, value in values.items())}')


def _print_errors(*messages: object) -> int:
    """Print ``messages`` to stderr, and return the exit status."""
    for message in messages:
        print(f'mmcsseg: {message}', file=sys.stderr)
    return 1 if messages else 0


if __name__ == '__main__':
    sys.exit(main())
