"""The model: its parts, its losses, how it is built and how it samples CoDs."""
