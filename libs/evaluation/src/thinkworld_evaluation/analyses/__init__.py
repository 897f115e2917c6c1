"""The paper's analyses of one model on held-out episodes, in the form that the report shows."""
