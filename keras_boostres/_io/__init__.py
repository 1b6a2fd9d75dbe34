"""Paths, atomic writes and `.keras` archives."""
