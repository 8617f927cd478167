"""Caches, atomic writes, spools and validated file input."""
