"""HDR to SDR tone mapping, because the networks were trained on SDR images."""

import threading

import av
from av.filter import Graph

from refseg.media.video import HLG_TRANSFER, PQ_TRANSFER

HDR_TRANSFERS = {PQ_TRANSFER, HLG_TRANSFER}
# This rendering intent maps HDR reference white to SDR white. `perceptual` darkens the image.
_SCALE_FILTER_OPTIONS = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


class ToneMapper:
    """FFmpeg takes seconds to build its lookup table, so all reads of a video share one graph."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self._graph, self._lock = Graph(), threading.Lock()
        source = self._graph.add_buffer(
            width=first_frame.width,
            height=first_frame.height,
            format=first_frame.format,
            time_base=first_frame.time_base,
        )
        filters = ("scale", _SCALE_FILTER_OPTIONS), ("format", "rgb24"), ("buffersink", None)
        self._graph.link_nodes(
            source, *(self._graph.add(*specification) for specification in filters)
        ).configure()

    def __call__(self, av_frame: av.VideoFrame) -> av.VideoFrame:
        with self._lock:
            self._graph.vpush(av_frame)
            return self._graph.vpull()
