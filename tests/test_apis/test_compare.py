"""Several methods, orders and seeds in one table."""

import csv
import statistics

import pytest
from helpers import assert_same_weights, load_step_results, make_two_step_config

from mmcsseg import InputError, apis
from mmcsseg.evaluation import tables
from mmcsseg_cli import main

SHORT_SCHEDULE = {
    'train_cfg.max_iters': 2,
    'later_steps.max_iters': 2,
    'train_dataloader.dataset.indices': 10,
    'val_dataloader.dataset.indices': 5,
}


def write_config(directory, shapes_root, name, method, **options):
    make_two_step_config(str(shapes_root), {**SHORT_SCHEDULE, **options}, method).dump(
        directory / f'{name}.py'
    )
    return directory / f'{name}.py'


def load_rows(directory):
    return list(csv.DictReader((directory / 'comparison.csv').open(encoding='utf-8')))


def test_compare_shares_step_0_skips_finished_runs_and_survives_failure(
    shapes_root, tmp_path, capsys
):
    configs = [
        write_config(tmp_path, shapes_root, 'broken', 'mib', **{'later_steps.lr_mult': 1e38}),
        write_config(tmp_path, shapes_root, '=a|b_<i>', 'plop'),
        write_config(tmp_path, shapes_root, 'fusion', 'score_fusion_memory'),
        write_config(tmp_path, shapes_root, 'own', 'rcil', **{'method.rc_blocks.first_step': 0}),
        write_config(tmp_path, shapes_root, 'joint', 'finetune', **{'scenario.steps': 'joint'}),
    ]  # fmt: skip
    out = tmp_path / 'out'
    result = apis.compare(configs, out)
    assert list(result.failures) == [out / 'broken/default/seed_42']
    assert len(list(out.glob('step_0/*/step_0.pth'))) == 2
    assert [row['Method'] for row in load_rows(out)] == ["'=a|b_<i>", 'fusion', 'own', 'joint']
    assert [int(row['Stored images']) > 0 for row in load_rows(out)] == [False, True, False, False]
    assert (
        float(load_rows(out)[3]['New'])
        == list(load_step_results(out / 'joint/default/seed_42')[0]['iou'].values())[5]
    )
    assert '<i>' not in (out / 'report.html').read_text()
    apis.train(configs[1], tmp_path / 'alone')
    checkpoint = out / '=a|b_<i>/default/seed_42/step_1.pth'
    assert_same_weights(checkpoint, tmp_path / 'alone/step_1.pth')

    mtime = checkpoint.stat().st_mtime_ns
    grid_flags = ['--seeds', 42, 1, '--orders', 'default', '5,4,3,2,1']
    command = ['compare', configs[1], '--work-dir', out, *grid_flags]
    assert main(list(map(str, command))) == 0 and checkpoint.stat().st_mtime_ns == mtime
    assert len(list(out.glob('step_0/*/step_0.pth'))) == 3
    runs = [load_step_results(directory)[-1]['all'] for directory in out.glob('=*/*/seed_*')]
    overall = next(row for row in load_rows(out) if row['Order'] == 'all')
    assert overall['Runs'] == '4'
    assert float(overall['All SD']) == pytest.approx(statistics.stdev(runs))
    assert '±' in capsys.readouterr().out

    changed = apis.compare(configs[2:3], out, options={'later_steps.max_iters': 3})
    assert 'later_steps.max_iters=2, not 3' in next(iter(changed.failures.values()))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'scenario.steps': '3-1'}, 'steps'),
        ({'scenario.overlapped': False}, 'overlapped'),
        ({'scenario.order': [5, 4, 3, 2, 1]}, 'class order'),
        ({'scoring': {'center_crop': 32}}, 'center_crop'),
        ({'train_dataloader.dataset.indices': 20}, 'training data'),
    ],
)
def test_compare_rejects_different_protocols_before_training(
    shapes_root, tmp_path, options, message
):
    configs = [
        write_config(tmp_path, shapes_root, 'a', 'mib'),
        write_config(tmp_path, shapes_root, 'b', 'mib', **options),
    ]
    with pytest.raises(InputError, match=f'differ in their .*{message}'):
        apis.compare(configs, tmp_path / 'out')
    assert not list(tmp_path.rglob('*.pth'))


def test_tables_escape_names_in_every_format():
    table = (
        ['name', 'IoU'],
        [['=1+1', 1.25], ['a|b\n*c*, "d" <b>', None], ['\\input{x} 50% & $_', 2.0]],
    )
    assert (
        tables.format_markdown_table(*table).splitlines()[3] == r'| a\|b\\n\*c\*, "d" \<b\> | - |'
    )
    assert r'\textbackslash{}input\{x\} 50\% \& \$\_ & 2.0 \\' in tables.format_latex_table(*table)
    parsed = list(csv.reader(tables.format_csv_table(*table).splitlines()))
    assert parsed[1:3] == [["'=1+1", '1.25'], [r'a|b\n*c*, "d" <b>', '']]
    assert len(tables.format_terminal_table(*table).splitlines()) == 7
