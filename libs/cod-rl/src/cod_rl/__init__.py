"""GRPO with a world-imagination reward, for any token policy."""
