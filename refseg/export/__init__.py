"""Writes tracks as results, mask images, videos and annotation files, and loads results."""
