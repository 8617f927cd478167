"""Prompt-independent video analysis: shots, keyframes, mask proposals, tracklets and tokens."""
