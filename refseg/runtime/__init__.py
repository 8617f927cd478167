"""Devices, precision, kernels, downloads and progress reporting."""
