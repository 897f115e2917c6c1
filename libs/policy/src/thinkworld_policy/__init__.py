"""The ThinkWorld model, its prompt, its checkpoint and its runtime."""
