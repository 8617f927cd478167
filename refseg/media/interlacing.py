"""Interlaced frames. PyAV exposes their field order only through FFmpeg's filters."""

from typing import Literal

import av
from av.filter import Graph

FieldOrder = Literal["tff", "bff"]
"""Top or bottom field first."""


def is_top_field_first(frame: av.VideoFrame) -> bool:
    """The stream's `field_order` is no substitute: in H.264 it is often wrong."""
    return _apply_filters(frame, ("select", "eq(interlace_type,TOPFIRST)")) is not None


def convert_fields(
    frame: av.VideoFrame, field_order: FieldOrder, pixel_format: str
) -> av.VideoFrame:
    """Flag the frame as interlaced, and resample each field's chroma separately."""
    filters = ("setfield", field_order), ("scale", "interl=1"), ("format", pixel_format)
    converted = _apply_filters(frame, *filters)
    assert converted is not None
    return converted


def _apply_filters(frame: av.VideoFrame, *filters: tuple[str, str]) -> av.VideoFrame | None:
    graph = Graph()
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}",
    )
    nodes = [graph.add(*specification) for specification in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    graph.vpush(frame)
    try:
        return graph.vpull()
    except av.BlockingIOError:
        return None
