"""The manual's configs build, its links resolve, and its reference matches the code."""

import re

import pytest
from helpers import ROOT
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from docs.generate_reference import PAGE, find_components, generate_page, list_arguments
from mmcsseg import apis
from mmcsseg.compat import strip_scopes
from mmcsseg.continual import Learner
from mmcsseg.datasets import ScenarioData
from mmcsseg.models.utils.dummy_forward import run_dummy_forward


def build_first_config(page, directory):
    source = re.search(r'```python\n([^`]*_base_[^`]*)```', (ROOT / page).read_text())[1]
    (directory / 'mine.py').write_text(source)
    init_default_scope('mmseg')
    config = apis.load_config(directory / 'mine.py')
    return config, revert_sync_batchnorm(MODELS.build(config['model']))


def list_anchors(page):
    headings = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
    return [re.sub(r'[^\w -]', '', heading.lower()).replace(' ', '-') for heading in headings]


def test_readme_config_builds_a_learner(tmp_path):
    config, model = build_first_config('README.md', tmp_path)
    learner = Learner(model, ScenarioData(strip_scopes(config)).scenario, config['method'])
    learner.initialize_model()
    assert len(learner.scenario.steps) == 6 and model.num_classes == 16


@pytest.mark.parametrize('page', ['docs/body-edge.md', 'docs/struct-token.md'])
def test_neck_and_head_configs_predict_logits(page, tmp_path):
    _, model = build_first_config(page, tmp_path)
    assert run_dummy_forward(model).shape[:2] == (1, 19)


def test_score_fusion_config_adds_a_class(tmp_path):
    config, model = build_first_config('docs/score-fusion.md', tmp_path)
    learner = Learner(model, ScenarioData(strip_scopes(config)).scenario, config['method'])
    learner.initialize_model(0)
    learner.begin_step()
    assert run_dummy_forward(model).shape[:2] == (1, 17)


def test_links_resolve_to_files_and_headings():
    for page in (*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), ROOT / 'tests/data/README.md'):
        for path, anchor in re.findall(r'\]\((?!https:)([^)#]*)#?([^)]*)\)', page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in list_anchors(target), (page, path, anchor)


def test_reference_is_current():
    assert PAGE.read_text(encoding='utf-8') == generate_page(), (
        'Run python docs/generate_reference.py.'
    )


def test_reference_describes_every_argument():
    descriptions = {
        f'{cls.__name__}.{name}': description
        for classes in find_components().values()
        for cls in classes
        for name, _, _, description in list_arguments(cls)
    }
    assert 'PixelLoss.distill_weight' in descriptions
    assert [name for name, description in descriptions.items() if not description] == []
