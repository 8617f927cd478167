"""Segmentation metrics: DAVIS J and F, AVSBench mIoU and F-score, and mask mAP."""
