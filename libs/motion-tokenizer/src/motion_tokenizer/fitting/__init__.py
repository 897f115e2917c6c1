"""Choosing a budget for some windows, and learning a vocabulary on them."""
