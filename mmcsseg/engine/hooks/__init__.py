"""The hooks that a continual run adds to mmengine's."""
