"""The index: each source is scanned and checked once, and the result is cached."""
