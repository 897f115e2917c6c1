"""From observations and samples to prompts, examples and batches."""
