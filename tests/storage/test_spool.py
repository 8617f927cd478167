import copy
import tracemalloc

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from refseg.media import open_video
from refseg.plugins import SimilarityThresholds
from refseg.runtime.progress import ignore_progress
from refseg.scene.build import build_scene_from_proposals
from refseg.scene.scene import MaskProposal
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask


@given(st.lists(st.text(), min_size=1), st.integers(0, 99), st.slices(12))
def test_spooled_list_behaves_like_list(items, index, item_slice):
    spooled = SpooledList(Spool(), items)
    for each in (items, spooled):
        each.append("last")
        each[index % len(each)] = "changed"
    assert list(spooled[item_slice]) == items[item_slice] and spooled[-1] == items[-1]
    assert spooled == items == list(copy.deepcopy(spooled))


def test_long_scene_is_spooled_to_disk():
    logits = np.random.default_rng(0).normal(3, 2, (160, 160)).astype(np.float32)
    video = open_video(np.zeros((600, 48, 48, 3), np.uint8), fps=1)

    def propose_masks(frame):
        return [MaskProposal(SoftMask.from_logits(logits, Region(0, 0, 48, 48), video.size), 1)]

    def embed_masks(*_):
        return torch.ones(1, 1)

    embed_masks.similarity_thresholds = SimilarityThresholds()
    tracemalloc.start()
    shots = {video.frame_range: list(video.frame_range)}
    scene = build_scene_from_proposals(
        video, shots, propose_masks, embed_masks, "", ignore_progress
    )
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    [observations] = (each.observations for each in scene.tracklets)
    assert (
        sum(len(each.proposal.mask.packed) for each in observations) > 10**7 > 20 * retained_bytes
    )
