"""Open-loop evaluation: a policy's actions on recorded episodes, beside the recorded actions."""
