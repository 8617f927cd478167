"""Incremental tracking output, and its accumulation into tracks."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from refseg.media import Video
from refseg.media.signature_matching import compute_signature
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.geometry import Size
from refseg.structures.masks import SoftMask
from refseg.structures.prompt_result import PromptResult
from refseg.structures.query import Anchor, Choice, is_in_ranges
from refseg.structures.track import Instance, Track, Update, list_object_masks
from refseg.tracking.duplicate_suppression import suppress_duplicates
from refseg.tracking.video_tracker import TrackingResult

TrackAnchors = Callable[[Sequence[Anchor]], Generator[TrackingResult, None, None]]


class Stream(Iterator[Update]):
    """Yields one `Update` per instance and frame. Closing the stream cancels tracking."""

    def __init__(
        self, prompt_results: Sequence[PromptResult], track_anchors: TrackAnchors, video: Video
    ) -> None:
        self.choices = [result.choices for result in prompt_results]
        """Each prompt's candidates, ranked by score."""
        self._prompt_results, self._video = prompt_results, video
        self._frame_range = video.frame_range if len(video.frame_range) < len(video) else None
        empty_masks = SpooledList(Spool(), [SoftMask(video.size)])
        self._masks = {
            (prompt_index, instance_id): empty_masks.repeat(len(video))
            for prompt_index, choices in enumerate(self.choices)
            for instance_id, choice in enumerate(choices)
            if choice.chosen
        }
        self._confidences = {key: np.zeros(len(video)) for key in self._masks}
        self._updates = _generate_updates(
            self.choices, track_anchors, video.size, video.frame_range
        )

    def __next__(self) -> Update:
        update = next(self._updates)
        if update.soft_mask:
            self._masks[update.prompt, update.instance][update.frame] = update.soft_mask
            self._confidences[update.prompt, update.instance][update.frame] = update.confidence
        return update

    def close(self) -> None:
        self._updates.close()

    def tracks(self) -> list[Track]:
        """Finish tracking and return one track per prompt.

        After `close`, the frames that were not tracked have empty masks.
        """
        for _ in self:
            pass
        tracks = [
            Track(
                result.text,
                result.choices[0].score if result.choices else 0.0,
                tuple(self._build_instances(prompt_index, result)),
                tuple(choice for choice in result.choices if not choice.chosen),
                self._video.size,
                len(self._video),
                result.heard,
                result.given_frames,
                result.clicks,
                self._frame_range,
                label=result.label,
            )
            for prompt_index, result in enumerate(self._prompt_results)
        ]
        signature = compute_signature(self._video, list_object_masks(tracks))
        return [replace(track, signature=signature) for track in tracks]

    def _build_instances(self, prompt_index: int, result: PromptResult) -> Iterator[Instance]:
        chosen = {
            instance_id: choice
            for instance_id, choice in enumerate(result.choices)
            if choice.chosen
        }
        suppress_duplicates(
            [self._masks[prompt_index, instance_id] for instance_id in chosen],
            list(chosen.values()),
        )
        for instance_id, choice in chosen.items():
            masks = self._masks[prompt_index, instance_id]
            if any(is_visible := list(map(bool, masks))):
                confidences = (self._confidences[prompt_index, instance_id] * is_visible).tolist()
                label = choice.label or "object" if result.labels_instances else None
                yield Instance(
                    instance_id, choice.score, masks, tuple(confidences), choice.query.active, label
                )


def _generate_updates(
    rankings: Sequence[Sequence[Choice]],
    track_anchors: TrackAnchors,
    size: Size,
    frame_range: range,
) -> Generator[Update, None, None]:
    queries = {
        (prompt_index, instance_id): choice.query
        for prompt_index, choices in enumerate(rankings)
        for instance_id, choice in enumerate(choices)
        if choice.chosen
    }
    # A key is (prompt index, instance id). Keys that share an anchor are tracked once.
    keys_by_anchor: defaultdict[Anchor, list[tuple[int, int]]] = defaultdict(list)
    for key, query in queries.items():
        for anchor in query.anchors:
            keys_by_anchor[anchor].append(key)

    anchors, key_lists = list(keys_by_anchor), list(keys_by_anchor.values())
    empty_mask = SoftMask(size)
    with closing(track_anchors(anchors)) as results:
        for anchor_index, frame, mask, confidence in results:
            for key in key_lists[anchor_index]:
                is_visible = is_in_ranges(frame, queries[key].active)
                yield Update(
                    *key, frame, mask if is_visible else empty_mask, confidence * is_visible
                )
    for key, query in queries.items():
        spans = sorted((anchor.span for anchor in query.anchors), key=lambda span: span.start)
        yield from (
            Update(*key, frame, empty_mask, 0.0)
            for frame in frame_range
            if not is_in_ranges(frame, spans)
        )
