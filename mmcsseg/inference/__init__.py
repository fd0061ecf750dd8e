"""Loading a checkpoint and predicting with it."""
