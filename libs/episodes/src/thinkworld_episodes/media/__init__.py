"""Turns a place in a user's file into RGB pictures."""
