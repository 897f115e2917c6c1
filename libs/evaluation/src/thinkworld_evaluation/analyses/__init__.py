"""Analyses of a model's CoDs and imagination on held-out episodes, in the form that the report shows."""
