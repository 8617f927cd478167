"""The web demo, and the sample clip. `sample.md` credits the clip's photographs."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.mp4")
