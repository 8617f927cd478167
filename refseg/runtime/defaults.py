"""The default settings, in a module that the command line can import without torch."""

QUALITY = "balanced"
TEXT_MODEL = "referformer"
SPEECH_MODEL = "whisper"
SOUND_MODEL = "tpavi"
TRACKER = "facebook/sam2.1-hiera-tiny"
