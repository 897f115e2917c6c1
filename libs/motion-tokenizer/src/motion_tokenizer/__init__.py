"""Turns wrist motion and action chunks into short token sequences within an error budget."""
