"""Errors, option validation, configs, devices and guarded file output."""
