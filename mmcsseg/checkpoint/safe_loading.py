"""Reading an untrusted checkpoint file without executing any code from it."""

import pickle
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..models.utils.classifiers import get_step_modules, get_training_modules, resize_to_state_dict
from ..utils.errors import InputError

_TENSOR_BUILDERS = {
    ('collections', 'OrderedDict'): OrderedDict,
    ('torch', 'Size'): torch.Size,
    ('torch._utils', '_rebuild_tensor_v2'): torch._utils._rebuild_tensor_v2,
    ('torch._utils', '_rebuild_parameter'): torch._utils._rebuild_parameter,
}


class _Inert(dict):
    """A no-op replacement for any other class or function that a pickle names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any, **kwargs: Any) -> '_Inert':
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def _ignore(self, value: Any) -> None:
        pass

    __setstate__ = append = extend = _ignore


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A class of its own each time, since a pickle may set attributes on what it gets.
        return _TENSOR_BUILDERS.get((module, name)) or type('Inert', (_Inert,), {})


_TENSOR_PICKLE = ModuleType('tensor_pickle')
vars(_TENSOR_PICKLE).update(
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def read_checkpoint_file(path: str | Path) -> dict[str, Any]:
    """Return a checkpoint's tensors and plain data, with ``state_dict`` and ``meta`` always present.

    mmengine's checkpoints hold pickled objects, which ``weights_only=True`` would reject.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f'The checkpoint {path} does not exist.')
    try:
        with path.open('rb') as file:
            # torch.load hands a TorchScript archive or a tar file to loaders of their own.
            is_zip = file.read(4) == b'PK\x03\x04'
        if is_zip and any(n.endswith('constants.pkl') for n in zipfile.ZipFile(path).namelist()):
            raise ValueError('it is TorchScript')
        if not is_zip and tarfile.is_tarfile(path):
            raise ValueError('it is a tar archive')
        content = torch.load(path, 'cpu', pickle_module=_TENSOR_PICKLE, weights_only=False)
    except Exception as error:  # Damaged bytes fail in many ways.
        raise InputError(
            f'The checkpoint {path} is truncated or is no PyTorch checkpoint.'
        ) from error
    state = content.get('state_dict', content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not any(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f'The checkpoint {path} holds no weights.')
    weights = {str(k).removeprefix('module.'): v for k, v in state.items() if isinstance(v, Tensor)}
    for key, value in weights.items():
        if not value.isfinite().all():
            raise InputError(
                f'The checkpoint {path} has NaN or infinite values in {key}: its training diverged '
                'or the file is corrupt, so use an earlier checkpoint.'
            )
    meta = content.get('meta')
    return {**content, 'state_dict': weights, 'meta': meta if isinstance(meta, dict) else {}}


def validate_state_dict(
    model: torch.nn.Module, weights: dict[str, Tensor], path: str | Path
) -> dict[str, Tensor]:
    """Return ``weights`` as ``model`` can load them strictly, or raise ``InputError``.

    Either side may lack a module that prediction never runs, such as an auxiliary head.
    """
    resize_to_state_dict(model, weights)
    model_state = model.state_dict()
    for key, value in model_state.items():
        is_training_only = key.partition('.')[0] in get_training_modules()
        if not (key in weights or is_training_only or key.endswith('num_batches_tracked')):
            raise InputError(f"The checkpoint {path} is not of the config's model: it lacks {key}.")
        if key in weights and weights[key].shape != value.shape:
            raise InputError(
                f"The checkpoint {path} is not of the config's model: its {key} has shape "
                f'{tuple(weights[key].shape)}, not {tuple(value.shape)}.'
            )
    required = ('backbone', 'neck', 'decode_head', *get_step_modules())
    extra = [key for key in weights if key not in model_state and key.partition('.')[0] in required]
    if extra:
        raise InputError(
            f"The checkpoint {path} is not of the config's model: it also has {extra[0]}."
        )
    return {key: weights.get(key, value) for key, value in model_state.items()}
