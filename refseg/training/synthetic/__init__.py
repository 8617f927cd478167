"""Synthetic scenes, motion and referring expressions."""
