"""Presents figures: as verdicts, as tables, and as the HTML report."""
