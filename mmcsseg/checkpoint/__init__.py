"""The checkpoint format, safe loading, and the embedded config."""
