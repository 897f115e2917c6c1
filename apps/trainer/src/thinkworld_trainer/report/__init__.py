"""A run's `report.html`: one file that needs no network."""
