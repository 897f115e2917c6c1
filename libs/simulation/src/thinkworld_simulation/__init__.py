"""Records demonstrations and evaluates any policy in closed loop."""
