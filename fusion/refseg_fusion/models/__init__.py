"""The directories of the shipped models."""

from pathlib import Path

REFERFORMER = Path(__file__).with_name("referformer")
SIMILARITY = Path(__file__).with_name("similarity")
WHISPER = Path(__file__).with_name("whisper")
WHISPER_TINY = Path(__file__).with_name("whisper-tiny")
WHISPER_SMALL = Path(__file__).with_name("whisper-small")
MFCC = Path(__file__).with_name("mfcc")
WAVELET = Path(__file__).with_name("wavelet")
TPAVI = Path(__file__).with_name("tpavi")
