"""Inspecting, rewriting and growing any mmseg model."""
