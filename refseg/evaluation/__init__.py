"""Benchmark evaluation: prediction, scoring and reports."""
