"""Trains and evaluates ThinkWorld: the thinkworld command."""
