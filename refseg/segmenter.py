"""The entry point of the Python API."""

from refseg.clip import Clip
from refseg.media import VideoSource, open_video
from refseg.model_loader import ModelLoader, NameOrPath
from refseg.structures.prompts import Sound


class Segmenter(ModelLoader):
    """Opens videos as clips that share one set of lazily loaded networks.

    One segmenter serves any number of clips, from any number of threads.
    """

    def open(
        self,
        source: VideoSource,
        fps: float | None = None,
        audio: NameOrPath | Sound | None = None,
        *,
        start: float | None = None,
        end: float | None = None,
    ) -> Clip:
        """Open a video, GIF, directory of frames, image or uint8 RGB array.

        `fps` overrides the source's timestamps, and `audio` its sound track. `start` and `end`
        restrict processing to a time range, in seconds.
        """
        video = open_video(source, fps, start, end)
        if video.damage_error:
            raise video.damage_error
        return Clip(video, self, audio if isinstance(audio, Sound) else Sound(audio))
