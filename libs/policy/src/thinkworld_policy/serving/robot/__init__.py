"""The robot's side of deployment: the control loop, limits on its commands, and LeRobot's robots."""
