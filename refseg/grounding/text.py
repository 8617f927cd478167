"""Grounds text and speech prompts in one video, with extra mask proposals on demand."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from refseg.decoder.image_predictor import ImagePredictor
from refseg.decoder.network import Sam2Network
from refseg.grounding.config import TEXT_CONFIG
from refseg.grounding.parts import PartGrounder
from refseg.grounding.selection import GroundingOutput, score_tracklets, select_choices
from refseg.media import Video
from refseg.plugins import HEAD, Backbone, Fusion, PromptTokens, Proposer, meanings
from refseg.scene.build import build_scene
from refseg.scene.heat_proposals import propose_from_heat
from refseg.scene.instance_search import find_instances
from refseg.scene.part_proposals import propose_parts
from refseg.scene.scene import Observation, Scene, Shots
from refseg.scene.tiled_search import find_small_objects
from refseg.storage.cache import CacheEntry
from refseg.structures.masks import SoftMask
from refseg.structures.query import Choice


class TextGrounder:
    """Builds a video's scene, and grounds prompts in it.

    Small objects, instances and parts are cached apart from `scene`, so that no prompt changes the
    result of another.
    """

    def __init__(
        self,
        video: Video,
        shots: Shots,
        proposer: Proposer,
        backbone: Backbone,
        network: Sam2Network,
        cache: CacheEntry,
    ) -> None:
        self._video, self._proposer, self._backbone = video, proposer, backbone
        self._create_predictor = partial(ImagePredictor, network)
        self._progress, self._cache = backbone.runtime.progress, cache
        self.scene = build_scene(
            video, shots, proposer, backbone, self._create_predictor, self._progress, cache
        )
        self._search_lock = threading.Lock()
        self._extended_scene: Scene | None = None
        self._instances: dict[frozenset[str], Scene] = {}
        self._parts: dict[tuple[int, SoftMask], list[Observation]] = {}

    def score_prompt(
        self, fusion: Fusion, prompt: Sequence[PromptTokens]
    ) -> tuple[Scene, GroundingOutput]:
        """Return the scene that was used, which may have extra proposals, and its scores."""
        scene, output = self.scene, score_tracklets(self.scene, fusion, prompt)
        if output.heat and not output.is_part:
            networks = self._backbone, self._create_predictor
            extra = propose_from_heat(self._video, scene, output.heat, *networks, self._progress)
            if extra and extra.tracklets:
                scene = scene.merge_with(extra)
                output = score_tracklets(scene, fusion, prompt)
        if output.margin < TEXT_CONFIG.confident_margin and not output.is_part:
            extended_scene = self._get_extended_scene()
            extended_output = score_tracklets(extended_scene, fusion, prompt)
            if (
                extended_output.margin > TEXT_CONFIG.confident_margin
                and extended_output.ranked[0].tracklet not in self.scene.tracklets
            ):
                return extended_scene, extended_output
        return scene, output

    def ground_prompt(
        self, fusion: Fusion, prompt: Sequence[PromptTokens], is_plural: bool | None
    ) -> list[Choice]:
        """Return the ranked choices. Unless it is None, `is_plural` overrides the fusion."""
        scene, output = self.score_prompt(fusion, prompt)
        if is_plural is not None:
            output = output._replace(is_plural=is_plural)
        if not output.is_part:
            if output.is_plural and output.margin > 0:
                output = self._add_instances(fusion, prompt, output)
            return select_choices(output)
        name_embedding = meanings(prompt)[0, HEAD].cpu().numpy()
        part_grounder = PartGrounder(name_embedding, self._get_parts, scene.thresholds)
        return part_grounder.select_choices(output)

    def _add_instances(
        self, fusion: Fusion, prompt: Sequence[PromptTokens], output: GroundingOutput
    ) -> GroundingOutput:
        """Add the matches among all instances of the detector classes that `output` matches."""
        matches = [*takewhile(lambda scored: scored.logit > 0, output.ranked)] or output.ranked[:1]
        if not (labels := frozenset(filter(None, (scored.tracklet.label for scored in matches)))):
            return output
        with self._search_lock:
            if labels not in self._instances:
                networks = self._proposer, self._backbone, self._create_predictor
                self._instances[labels] = find_instances(
                    self._video, self.scene.shots, labels, *networks, self._progress
                )
        instances, bonus = self._instances[labels], TEXT_CONFIG.instance_logit_bonus
        # The presence decision stands, and so do the scene's matches, which suppress duplicates.
        ranked = [
            replace(scored, logit=scored.logit + bonus, margin=output.margin)
            for scored in score_tracklets(instances, fusion, prompt).ranked
            if scored.logit + bonus > 0
        ]
        return output._replace(ranked=matches + ranked + output.ranked[len(matches) :])

    def _get_extended_scene(self) -> Scene:
        """Return `scene` plus the small objects of the tiled search, which runs at most once."""
        with self._search_lock:
            if self._extended_scene is None:
                networks = self._proposer, self._backbone, self._create_predictor
                small_objects = find_small_objects(
                    self._video, self.scene, *networks, self._progress, self._cache
                )
                self._extended_scene = self.scene.merge_with(small_objects)
            return self._extended_scene

    def _get_parts(self, parent: Observation) -> list[Observation]:
        with self._search_lock:
            if (key := (parent.frame_index, parent.proposal.mask)) not in self._parts:
                pixels = self._video.read_frame(parent.frame_index).pixels
                self._parts[key] = propose_parts(
                    parent, pixels, self._backbone, self._create_predictor
                )
            return self._parts[key]
