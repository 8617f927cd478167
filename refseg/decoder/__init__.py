"""SAM 2.1 (Ravi et al., 2024, "SAM 2: Segment Anything in Images and Videos").

The pretrained weights run in refseg's own forward pass, which accepts a crop window of any aspect
ratio instead of a whole frame at 1024x1024. In tensor shapes, h and w count coarse tokens.
"""
