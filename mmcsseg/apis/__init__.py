"""The public API: one function per command. The command line only parses and prints."""

from ..inference.image_predictor import ImagePredictor
from ..utils.config_loading import load_config
from .adapt import Generalisation, adapt
from .compare import Comparison, compare
from .convert import convert
from .demo import demo
from .directory_dataset import Folder
from .draw import draw
from .edit import edit
from .export import Exported, export
from .inspect import Inspection, inspect
from .learn import learn
from .predict import Predictions, load_predictor, predict
from .report import report
from .test import test, test_folder
from .train import train

__all__ = [
    'Comparison',
    'Exported',
    'Folder',
    'Generalisation',
    'ImagePredictor',
    'Inspection',
    'Predictions',
    'adapt',
    'compare',
    'convert',
    'demo',
    'draw',
    'edit',
    'export',
    'inspect',
    'learn',
    'load_config',
    'load_predictor',
    'predict',
    'report',
    'test',
    'test_folder',
    'train',
]
