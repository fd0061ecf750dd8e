"""What pyproject.toml cannot say: configs ship inside the package, and dependencies stand once."""

from pathlib import Path

from setuptools import find_namespace_packages, setup

base, stack = (
    [line for line in part.splitlines() if line and not line.startswith('#')]
    for part in Path('requirements.txt').read_text().split('# [stack]')
)
config_folders = find_namespace_packages('configs', exclude=['*__pycache__'])

setup(
    packages=[
        *find_namespace_packages(include=['mmcsseg', 'mmcsseg.*'], exclude=['*__pycache__']),
        'mmcsseg.configs',
        *(f'mmcsseg.configs.{name}' for name in config_folders),
    ],
    package_dir={'mmcsseg': 'mmcsseg', 'mmcsseg.configs': 'configs'},
    package_data={'mmcsseg.visualization': ['*.html']},
    py_modules=['mmcsseg_cli'],
    install_requires=base,
    extras_require={
        'stack': stack,
        'onnx': ['onnx', 'onnxruntime', 'onnxscript'],
        'dev': ['import-linter', 'mypy', 'playwright', 'pytest', 'pytest-xdist', 'ruff'],
    },
)
