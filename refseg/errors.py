"""Errors that a user can act on. Each message is one line that names the cause."""


class RefsegError(Exception):
    """The base class of every exception that refseg raises for an expected failure."""


class InputError(RefsegError, ValueError):
    """A video, prompt, dataset or setting is invalid."""


class NoSpeechError(InputError):
    """A recording contains only silence or noise."""


class DamagedVideoError(InputError):
    """A video cannot be decoded from the frame index `frame`, whose timestamp is `seconds`."""

    def __init__(self, message: str, frame: int = 0, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.frame, self.seconds = frame, seconds


class ModelError(RefsegError):
    """A model or plug-in is unknown, cannot be loaded, or returned invalid output."""


class DeviceError(RefsegError):
    """The device or precision is unknown or unavailable, or the device is out of memory."""


class DeviceWarning(UserWarning):
    """`device="auto"` selected the CPU although the machine has a GPU."""


class OutputError(RefsegError):
    """The results cannot be written to the requested path."""
