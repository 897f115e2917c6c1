"""How a dataset's cameras and columns map onto an embodiment."""
