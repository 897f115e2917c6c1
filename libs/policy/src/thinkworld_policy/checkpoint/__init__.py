"""A checkpoint's manifest, files and location."""
