"""The version, in a file that setup.py can read without importing torch."""

__version__ = '0.4.0'
