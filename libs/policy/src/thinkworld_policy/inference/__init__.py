"""The deployed policy: from a live observation to a chunk of actions."""
