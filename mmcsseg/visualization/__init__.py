"""Overlays, thumbnails and the HTML report."""
