"""The runners and their loops."""
