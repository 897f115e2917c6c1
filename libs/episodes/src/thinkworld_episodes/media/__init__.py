"""Turns a position in a user's file into RGB images."""
