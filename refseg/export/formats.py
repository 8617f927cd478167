"""The registry of export formats. It has no heavy imports, so that `--help` stays fast."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from refseg.errors import InputError

Content = Literal["object", "background"]
_OBJECT: tuple[Content, ...] = ("object",)
_WHOLE_FRAME: tuple[Content, ...] = ("object", "background")


class ExportFormat(NamedTuple):
    path: str
    """Relative to the output directory. A path with no suffix is a directory."""
    writer: str | None
    """`module.function` in `refseg.export`, imported on use and called with (context, path)."""
    title: str
    has_labels: bool = False
    """Whether it stores the prompts' labels as class names."""
    blurred_content: Content | None = None
    exposed_content: tuple[Content, ...] = ()
    """The source content that it shows unblurred. Empty for the overlay, which inherits blurs."""
    frame_writer: str | None = None
    """Like `writer`, but a context manager whose value is called with each decoded frame."""


EXPORTS = {
    "masks": ExportFormat("masks", "rendering.write_mask_pngs", "Mask PNGs"),
    "overlay": ExportFormat(
        "overlay.mp4", None, "Overlay video", frame_writer="rendering.open_overlay_video"
    ),
    "cutout-prores": ExportFormat(
        "exports/cutout.mov",
        None,
        "Cut-out, ProRes 4444",
        frame_writer="rendering.open_cutout_prores",
        exposed_content=_OBJECT,
    ),
    "cutout-webm": ExportFormat(
        "exports/cutout.webm",
        None,
        "Cut-out, WebM",
        frame_writer="rendering.open_cutout_webm",
        exposed_content=_OBJECT,
    ),
    "cutout-pngs": ExportFormat(
        "exports/cutout",
        None,
        "Cut-out, PNGs",
        frame_writer="rendering.open_cutout_pngs",
        exposed_content=_OBJECT,
    ),
    "cutout-exrs": ExportFormat(
        "exports/cutout-exr",
        None,
        "Cut-out, EXRs",
        frame_writer="rendering.open_cutout_exrs",
        exposed_content=_OBJECT,
    ),
    "matte": ExportFormat(
        "exports/matte.mp4", None, "Matte video", frame_writer="rendering.open_matte_video"
    ),
    "blur-object": ExportFormat(
        "exports/blurred.mp4",
        None,
        "Object blurred",
        frame_writer="rendering.open_blurred_object_video",
        blurred_content="object",
        exposed_content=("background",),
    ),
    "blur-background": ExportFormat(
        "exports/blurred-background.mp4",
        None,
        "Background blurred",
        frame_writer="rendering.open_blurred_background_video",
        blurred_content="background",
        exposed_content=_OBJECT,
    ),
    "palette": ExportFormat("exports/palette", "rendering.write_palette_pngs", "Palette PNGs"),
    "coco": ExportFormat(
        "exports/coco.json", "annotations.write_coco", "COCO JSON", has_labels=True
    ),
    "youtube-vis": ExportFormat(
        "exports/youtube-vis.json",
        "annotations.write_youtube_vis",
        "YouTube-VIS JSON",
        has_labels=True,
    ),
    "yolo": ExportFormat(
        "exports/yolo",
        "annotations.write_yolo",
        "YOLO-seg",
        frame_writer="rendering.open_yolo_images",
        has_labels=True,
        exposed_content=_WHOLE_FRAME,
    ),
    "cvat": ExportFormat("exports/cvat.xml", "annotations.write_cvat", "CVAT XML", has_labels=True),
    "boxes": ExportFormat(
        "exports/boxes.csv", "annotations.write_boxes_csv", "Boxes, CSV", has_labels=True
    ),
    "frames": ExportFormat(
        "exports/frames",
        None,
        "Frames, JPEG",
        frame_writer="rendering.open_frame_jpegs",
        exposed_content=_WHOLE_FRAME,
    ),
}
DEFAULT_EXPORTS = ("masks", "overlay")
CHECKLIST_PATH = "exports/frames-to-check.txt"


def check_export_names(names: list[str]) -> None:
    if unknown_names := [name for name in names if name not in EXPORTS]:
        raise InputError(f"Unknown export {unknown_names[0]!r}: use {', '.join(EXPORTS)}.")


def list_exposure_warnings(names: Collection[str]) -> list[str]:
    """Returns a warning for each blur in `names` whose content another export in `names` shows."""
    exports = [EXPORTS[name] for name in dict.fromkeys(names)]
    return [
        f"The {content} is NOT blurred in: {', '.join(paths)}"
        for content in (export.blurred_content for export in exports if export.blurred_content)
        if (paths := [export.path for export in exports if content in export.exposed_content])
    ]
