"""Batch segmentation of the videos and text prompts in a CSV table."""
