"""Stateless array operations: optical flow, RLE, crops and color histograms."""
