"""The domain generalization protocol: tune on one domain, and evaluate on the others."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from ..adaptation import Adaptation
from ..adaptation.domain_evaluator import SCORE_CACHE, CachedDomainEvaluator, DomainDataset
from ..compat import strip_scopes
from ..engine.runner.work_dir import WorkDir
from ..evaluation.metrics.calibration import plot_reliability
from ..evaluation.tables import format_terminal_table
from ..inference.loaded_model import LoadedModel
from ..utils.config_loading import ConfigSource
from ..utils.device import DeviceSource, select_device, use_device
from ..utils.errors import InputError
from ..utils.files import compute_file_digest
from ..utils.outputs import check_outputs, write_output
from ..utils.provenance import PLOT, define_text_kind
from ..utils.validation import validate_options
from ..version import __version__
from .train import prepare_config

_DEFAULTS: dict[str, Any] = {
    'tune_on': None,
    'targets': (),
    'search': {'alpha': [step / 10 for step in range(11)]},
    'rows': {'no adaptation': 'none', 'SaN': 'san', 'SaN + views': 'views', 'full': 'full'},
}
# The cheapest level at which each option has an effect. All others need 'full'.
_MIN_LEVELS = {'alpha': 'san', 'scales': 'views', 'variants': 'views'}
_COLUMNS = ('mIoU', 'classECE', 'pooledECE')
_JSON_KIND = define_text_kind(r'\{"tuned_on": ')
_TEXT_KIND = define_text_kind(r'Chosen on .*: ')
_OUTPUT_KINDS = {'.json': _JSON_KIND, '.txt': _TEXT_KIND, '.png': PLOT, '.cache': SCORE_CACHE}
_PROTOCOL_SCHEMA = {
    'tune_on': str | None,
    'targets': str | Sequence[str],
    'search': Mapping[str, Any] | None,
    'rows': Mapping[str, Any],
}


@dataclass
class Generalisation:
    """The result of :func:`adapt`.

    Attributes:
        tuned_on: The name of the validation domain.
        chosen: The best value of each searched option.
        trials: Each trial as (option, value, mIoU on ``tuned_on``).
        scores: The metrics, by target domain and then by row.
    """

    tuned_on: str
    chosen: dict[str, Any]
    trials: list[tuple[str, Any, float]]
    scores: dict[str, dict[str, dict[str, Any]]]

    def __str__(self) -> str:
        rows = [
            [target, row, *(s[key] for key in _COLUMNS), f'{s["seconds"]:.2f}', s['diverged']]
            for target, by_row in self.scores.items()
            for row, s in by_row.items()
        ]
        chosen = ', '.join(f'{key}={value}' for key, value in self.chosen.items()) or 'nothing'
        table = format_terminal_table(['target', 'method', *_COLUMNS, 's/image', 'diverged'], rows)
        return f'Chosen on {self.tuned_on}: {chosen}\n{table}'


def adapt(
    config: ConfigSource,
    checkpoint: str | Path,
    work_dir: str | Path | None = None,
    *,
    tune_on: str | None = None,
    targets: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    device: DeviceSource = None,
) -> Generalisation:
    """Tune the adaptation options on one of the config's ``domains``, and evaluate every target.

    Args:
        config: A config with ``domains`` and a ``protocol``, or its path.
        checkpoint: The model to adapt.
        work_dir: The directory for ``adaptation.json``, ``.txt`` and ``.png``.
        tune_on: The validation domain; by default ``protocol.tune_on``.
        targets: The target domains; by default ``protocol.targets``.
        options: Config overrides, as for ``train``.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``; by default CUDA if it is available.

    Returns:
        The selected options and the metrics on each target.
    """
    full_config = prepare_config(config, work_dir, options, 'none')
    entries = strip_scopes(full_config)
    protocol = _get_protocol(entries, tune_on, targets)
    shared_options = entries.get('adaptation') or {}
    if not isinstance(shared_options, dict) or 'level' in shared_options:
        raise InputError(
            'With mmcsseg adapt, adaptation holds the options that all rows share: name levels '
            'and presets in protocol.rows.'
        )

    def build_adaptation(row: Any, chosen: Mapping[str, Any]) -> Adaptation:
        return Adaptation.from_config(row, defaults={**shared_options, **chosen})

    for row in protocol['rows'].values():
        build_adaptation(row, {})
    for key, values in protocol['search'].items():
        for value in values:
            build_adaptation('full', {key: value})

    directory, device = WorkDir(full_config.work_dir), select_device(device)
    stem = directory.path / 'adaptation'
    outputs = {stem.with_suffix(suffix): kind for suffix, kind in _OUTPUT_KINDS.items()}
    check_outputs(outputs, [checkpoint, config], '--work-dir')
    loaded = LoadedModel.open(checkpoint, full_config)
    validation, *target_domains = (
        DomainDataset(name, entries['domains'][name], loaded.checkpoint)
        for name in (protocol['tune_on'], *protocol['targets'])
    )
    for target in target_domains:
        if overlap := validation.images.keys() & target.images.keys():
            raise InputError(
                f'{validation.name} shares {len(overlap)} images with the target {target.name}, '
                f'such as {target.images[min(overlap)]}: options must not be tuned on a target.'
            )

    identity = [compute_file_digest(Path(checkpoint).expanduser()), loaded.config, __version__]
    with use_device(device), directory.acquire_lock():
        model, cache_path = loaded.model.to(device), stem.with_suffix('.cache')
        evaluate = CachedDomainEvaluator(model, loaded.checkpoint, identity, cache_path)
        chosen, trials = _search_options(
            protocol['search'],
            lambda level, trial: evaluate(validation, build_adaptation(level, trial))['mIoU'],
        )
        rows = {name: build_adaptation(row, chosen) for name, row in protocol['rows'].items()}
        metrics = {t.name: {k: evaluate(t, v) for k, v in rows.items()} for t in target_domains}
        result = Generalisation(validation.name, chosen, trials, metrics)
        text = json.dumps(asdict(result), ensure_ascii=False)
        write_output(stem.with_suffix('.json'), _JSON_KIND, text)
        write_output(stem.with_suffix('.txt'), _TEXT_KIND, f'{result}\n')
        curves = {t: {row: s['curve'] for row, s in m.items()} for t, m in metrics.items()}
        plot_reliability(curves, stem.with_suffix('.png'))
    return result


def _get_protocol(
    config: Mapping[str, Any], tune_on: str | None, targets: Sequence[str] | None
) -> dict[str, Any]:
    options = validate_options(_PROTOCOL_SCHEMA, config.get('protocol'), 'protocol')
    protocol = {**_DEFAULTS, **options}
    targets = targets or protocol['targets']
    protocol.update(
        tune_on=tune_on or protocol['tune_on'],
        rows={name: row for name, row in protocol['rows'].items() if row is not None},
        targets=[targets] if isinstance(targets, str) else list(targets),
        search={
            key: values if isinstance(values, list | tuple) else [values]
            for key, values in (protocol['search'] or {}).items()
            if values is not None
        },
    )
    if not (protocol['tune_on'] and protocol['targets']):
        raise InputError('Name the validation domain with --tune-on, and the rest with --targets.')
    domains = config.get('domains') or {}
    for name in (protocol['tune_on'], *protocol['targets']):
        if name not in domains:
            raise InputError(
                f"The config's domains lack {name!r}; they are {', '.join(domains) or 'none'}."
            )
    if protocol['tune_on'] in protocol['targets']:
        raise InputError(
            f'{protocol["tune_on"]} is a target, and options must not be tuned on a target: '
            'name another domain with --tune-on.'
        )
    return protocol


def _search_options(
    grid: Mapping[str, Sequence[Any]], evaluate: Callable[[str, dict[str, Any]], float]
) -> tuple[dict[str, Any], list[tuple[str, Any, float]]]:
    """Search ``grid`` one option at a time, with each earlier option fixed at its best value."""
    chosen: dict[str, Any] = {}
    trials = []
    for key, values in grid.items():
        key_trials = []
        for value in values:
            miou = evaluate(_MIN_LEVELS.get(key, 'full'), {**chosen, key: value})
            print_log(f'{key}={value}: mIoU {miou:.2f}', 'current')
            key_trials.append((key, value, miou))
        chosen[key] = max(key_trials, key=lambda trial: trial[2])[1]
        trials += key_trials
    return chosen, trials
