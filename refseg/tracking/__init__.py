"""Propagates queries through a video, with crop windows, optical flow and re-identification.

The network is SAM 2 (Ravi et al., 2024, "SAM 2: Segment Anything in Images and Videos"). SAM 2
encodes every whole frame and stores every prediction in its memory. This tracker instead runs it
on a crop window around each object, interpolates skipped frames by optical flow, and verifies each
mask before it enters the memory. `video_tracker.VideoTracker` is the entry point.
"""
