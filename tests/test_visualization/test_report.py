"""The report, in a real browser."""

import os
import shutil

import pytest
from helpers import (
    compute_iou,
    load_masks,
    load_step_results,
    make_directory_spec,
    make_three_step_config,
)
from playwright.sync_api import sync_playwright

import mmcsseg_cli
from mmcsseg import InputError, apis

MARKUP = '<img src onerror="document.title()"></td> & "co"'


@pytest.fixture(scope='module')
def open_page():
    executable = os.environ.get('CHROMIUM') or next(
        filter(None, map(shutil.which, ['chromium', 'google-chrome'])), None
    )
    if executable is None and not os.environ.get('CI'):
        pytest.skip('needs Chromium on PATH, or in $CHROMIUM')
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=['--disable-quic'])

        def load_page(path):
            page, requests = browser.new_page(), []
            page.on('request', lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert [url for url in requests if not url.startswith('data:')] == [path.as_uri()]
            assert page.evaluate('[...document.images].every(image => image.naturalWidth > 0)')
            return page

        yield load_page
        browser.close()


def test_report_shows_two_runs(rcil_run, shapes_root, tmp_path, open_page):
    config, work_dir = rcil_run
    options = {
        'scenario': config.scenario, 'load_from': str(work_dir / 'step_0.pth'),
        'later_steps.max_iters': 60, 'later_steps.lr_mult': 1,
    }  # fmt: skip
    apis.train(make_three_step_config(shapes_root, options, 'finetune'), tmp_path / 'finetune')
    page = open_page(apis.report([work_dir, tmp_path / 'finetune'], tmp_path / 'page.html'))
    assert page.locator('svg').first.locator('circle').count() == 6
    assert page.locator('.warning').count() == 0
    row = page.locator('#run1 .heat tbody tr').nth(1).locator('th, td').all_inner_texts()
    assert row == [
        'pentagon',
        *(f'{entry["iou"]["pentagon"]:.1f}' for entry in load_step_results(work_dir)),
    ]
    assert (
        '% background'
        in page.locator('#run2 .forgotten tr', has_text='pentagon').first.inner_text()
    )
    for run in ('#run1', '#run2'):
        assert page.locator(f'{run} .samples tbody tr').first.locator('img').count() == 2 + 3


def test_report_shows_directory_metrics_and_escapes_names(
    closed_form_checkpoint, shapes_root, tmp_path, open_page
):
    grown, work_dir = tmp_path / 'grown.pth', tmp_path / '<b>metrics'
    apis.learn(
        make_directory_spec(shapes_root / 'train', {3: MARKUP}, others='background'),
        grown,
        start=closed_form_checkpoint,
    )
    flags = ['--images', shapes_root / 'val/images', '--masks', shapes_root / 'val/masks']
    flags += ['--others', 'background', '--classes', '1=disc,', '2=square', '--work-dir', work_dir]
    assert mmcsseg_cli.main(list(map(str, ['test', closed_form_checkpoint, *flags]))) == 0
    result = apis.test_folder(
        grown,
        make_directory_spec(
            shapes_root / 'val', {1: 'disc', 2: 'square', 3: MARKUP}, others='background'
        ),
        work_dir,
    )
    apis.predict(grown, shapes_root / 'val/images', tmp_path / 'masks')
    assert result['iou'][MARKUP] == pytest.approx(
        100 * compute_iou(load_masks(tmp_path / 'masks'), load_masks(shapes_root / 'val/masks'), 3)
    )

    page = open_page(apis.report(work_dir))
    assert page.locator('.heat tbody th').all_inner_texts() == [
        'background',
        'disc',
        'square',
        MARKUP,
    ]
    assert page.locator('h2').inner_text() == '<b>metrics'
    assert page.locator('b, img[onerror]').count() == 0
    assert page.locator('.samples tbody tr').first.locator('img').count() == 2 + 2


def test_report_and_test_folder_reject_invalid_input(closed_form_checkpoint, shapes_root, tmp_path):
    with pytest.raises(
        InputError, match=r'has the class triangle, but .* knows only background, disc, square'
    ):
        apis.test_folder(
            closed_form_checkpoint,
            make_directory_spec(shapes_root / 'val', '3=triangle', others='background'),
            tmp_path,
        )
    with pytest.raises(InputError, match='holds no results'):
        apis.report(tmp_path)
    (tmp_path / 'results.json').write_text('{"format": 1, "na')
    with pytest.raises(InputError, match=r'results\.json is damaged'):
        apis.report(tmp_path)


def test_inspect_counts_classes_of_config(shapes_root):
    result = apis.inspect(make_three_step_config(shapes_root))
    masks = load_masks(shapes_root / 'train/masks')
    assert result.classes[-1] == (
        2,
        'hexagon',
        (masks == 5).any(axis=(1, 2)).sum(),
        (masks == 5).sum(),
    )
    assert not result.problems
    assert 'Step 2 has no training images' in str(
        apis.inspect(make_three_step_config(shapes_root, {'train_dataloader.dataset.indices': [0]}))
    )
