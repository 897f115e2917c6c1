"""Reads robot and human recordings in place, as training windows."""
