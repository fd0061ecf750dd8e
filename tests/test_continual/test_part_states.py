"""A part's stored state is loaded or rejected, and parts share their passes."""

import pytest
import torch
from helpers import assert_same_weights, build_learner_after_step_0, make_two_step_config

from mmcsseg import InputError, apis
from mmcsseg.continual import Learner
from mmcsseg.engine.runner import continual_runner


@pytest.fixture
def learner():
    return build_learner_after_step_0(['background', 'a', 'b'], '1-1', method='recommended')


def test_load_part_states_follows_a_renamed_config_entry(learner):
    states = learner.get_part_states()
    states['other:PrototypeReplay'] = states.pop('replay:PrototypeReplay')
    states['other:PrototypeReplay']['_extra_state']['counts'] = {'a': 7.0}
    learner.load_part_states(states)
    assert learner.parts['replay'].counts == {'a': 7.0}


def test_load_part_states_rejects_a_renamed_class(learner):
    states = learner.get_part_states()
    states['replay:FormerName'] = states.pop('replay:PrototypeReplay')
    with pytest.raises(InputError, match=r'method\.replay is that of FormerName'):
        learner.load_part_states(states)


def test_load_part_states_rejects_a_missing_attribute(learner):
    states = learner.get_part_states()
    del states['replay:PrototypeReplay']['_extra_state']['counts']
    with pytest.raises(InputError, match=r'method\.replay.*counts'):
        learner.load_part_states(states)


def test_stages_has_no_side_effects(learner):
    learner.begin_step()
    trainable = [parameter.requires_grad for parameter in learner.parameters()]
    random_state = torch.get_rng_state()
    learner.stages()
    assert [parameter.requires_grad for parameter in learner.parameters()] == trainable
    assert torch.equal(torch.get_rng_state(), random_state)


def test_shared_pass_halves_the_reads_and_keeps_the_weights(shapes_root, tmp_path, monkeypatch):
    calls, forward = [], Learner.forward_for_statistics
    monkeypatch.setattr(
        Learner, 'forward_for_statistics', lambda *a, **k: calls.append(1) or forward(*a, **k)
    )
    config = make_two_step_config(shapes_root, method='recommended')
    apis.train(config, tmp_path / 'shared')
    shared_count = len(calls)
    monkeypatch.setattr(
        continual_runner, 'group_stages', lambda stages: [[stage] for stage in stages]
    )
    apis.train(config, tmp_path / 'separate')
    assert len(calls) - shared_count == 2 * shared_count
    assert_same_weights(tmp_path / 'shared/step_1.pth', tmp_path / 'separate/step_1.pth')
