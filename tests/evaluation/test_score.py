"""`refseg score`, on predictions whose metrics are known."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from refseg import InputError
from refseg.evaluation.benchmarks import BenchmarkSubset
from refseg.evaluation.scoring import score_predictions
from refseg.export.images import write_label_map, write_png
from refseg.ops.rle import encode_rle


def write_label_maps(directory, labels):
    for index, label_map in enumerate(labels):
        write_label_map(directory / f"ride/{index:05d}.png", label_map)


def test_semi_supervised_scores_match_vos_benchmark(dataset_roots, labeled_clip, tmp_path):
    reference = pytest.importorskip("vos_benchmark.benchmark")
    write_label_maps(tmp_path / "masks", np.roll(labeled_clip[1], (3, 7), axis=(1, 2)))
    write_label_maps(tmp_path / "truth", labeled_clip[1])
    [actual] = score_predictions(
        BenchmarkSubset.read("davis17", dataset_roots["davis17"], limit=1), tmp_path / "masks"
    )
    expected = reference.benchmark(
        [str(tmp_path / "truth")], [str(tmp_path / "masks")], num_processes=1, verbose=False
    )
    assert 0.3 < actual.metrics["J&F"] < 0.9
    assert list(actual.metrics.values()) == pytest.approx(
        [values[0] / 100 for values in expected[:3]], abs=1e-6
    )


def test_matching_ignores_id_swaps_extra_objects_and_void_and_averages_sets(
    dataset_roots, labeled_clip, tmp_path
):
    labels = labeled_clip[1]
    with_extra_object, with_void_pixels = labels.copy(), labels.copy()
    with_extra_object[:, :4, 300:310], with_void_pixels[:, :, 356:] = 5, 1
    swapped_ids, first_object_only = np.uint8([0, 2, 1])[labels], labels * (labels == 1)
    predictions = swapped_ids, with_extra_object, with_void_pixels, first_object_only
    for set_index, label_maps in enumerate(predictions):
        write_label_maps(tmp_path / f"anno_{set_index}", label_maps)
    [score] = score_predictions(
        BenchmarkSubset.read("ref-davis17", dataset_roots["ref-davis17"], limit=1), tmp_path
    )
    assert score.metrics == pytest.approx({"J&F": 0.875, "J": 0.875, "F": 0.875}, abs=1e-6)


@pytest.fixture
def perfect_predictions(dataset_roots, tmp_path):
    return shutil.copytree(
        dataset_roots["ref-youtube-vos"] / "valid/Annotations", tmp_path / "Annotations"
    )


def test_missing_prediction_raises_or_scores_zero(dataset_roots, perfect_predictions):
    subset = BenchmarkSubset.read("ref-youtube-vos", dataset_roots["ref-youtube-vos"])
    directory = perfect_predictions
    assert score_predictions(subset, directory.parent)[0].metrics["J&F"] == 1
    (directory / "ride/1/00005.png").unlink()
    with pytest.raises(InputError, match=r"00005\.png"):
        score_predictions(subset, directory)
    [score] = score_predictions(subset, directory, missing_is_zero=True)
    assert score.metrics["J&F"] == pytest.approx(5 / 6) and len(score.missing_predictions) == 1
    write_png(directory / "ride/1/00005.png", np.zeros((360, 160), bool))
    with pytest.raises(InputError, match="is 160x360, but its ground truth is 360x160"):
        score_predictions(subset, directory)


def test_submission_is_validated_before_writing(
    run_cli, dataset_roots, perfect_predictions, tmp_path
):
    root = shutil.copytree(dataset_roots["ref-youtube-vos"], tmp_path / "data")
    shutil.rmtree(root / "valid/Annotations")
    command = "score", "ref-youtube-vos", root, perfect_predictions, "-o"
    assert "no score" in run_cli(*command, tmp_path / "good")[1]
    assert (tmp_path / "good/submission-part.zip").exists()
    Image.new("L", (360, 160), 1).save(perfect_predictions / "ride/0/00000.png")
    assert "0 and 255" in run_cli(*command, tmp_path / "bad")[2] and not (tmp_path / "bad").exists()


def test_a2d_masks_are_transposed_and_frames_are_one_based(
    run_cli, dataset_roots, labeled_clip, tmp_path
):
    samples = {
        "f_1_i_7": labeled_clip[1][0] == 1,
        "f_1_i_8": labeled_clip[1][0] == 2,
        "f_2_i_7": labeled_clip[1][1] == 1,
    }
    results = [
        {"image_id": f"v_-ride_{suffix}", "score": 1, "segmentation": encode_rle(mask)}
        for suffix, mask in samples.items()
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    [score] = score_predictions(
        BenchmarkSubset.read("a2d-sentences", dataset_roots["a2d-sentences"]),
        tmp_path / "results.json",
    )
    assert set(score.metrics.values()) == {1} and len(score.samples) == 3


def test_report_page_escapes_html_in_expressions(
    run_cli, dataset_roots, perfect_predictions, tmp_path
):
    root = shutil.copytree(dataset_roots["ref-youtube-vos"], tmp_path / "data")
    file = root / "meta_expressions/valid/meta_expressions.json"
    file.write_text(file.read_text().replace("the woman", "<script>x</script>"))
    run_cli("score", "ref-youtube-vos", root, perfect_predictions, "-o", tmp_path / "out")
    page = (tmp_path / "out/worst.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_palette_prediction_is_read_by_index(dataset_roots, labeled_clip, perfect_predictions):
    image = Image.frombytes("P", (360, 160), np.uint8(labeled_clip[1][0] == 1).tobytes())
    image.putpalette([0] * 6)
    image.save(perfect_predictions / "ride/0/00000.png")
    subset = BenchmarkSubset.read("ref-youtube-vos", dataset_roots["ref-youtube-vos"])
    assert score_predictions(subset, perfect_predictions)[0].metrics["J"] == 1


@pytest.mark.parametrize(("active_level", "silent_level"), [(1, 0), (255, 1)])
def test_avsbench_distinguishes_binary_masks_from_low_probabilities(
    dataset_roots, labeled_clip, tmp_path, active_level, silent_level
):
    for index in range(5):
        levels = (
            active_level * (labeled_clip[1][0] == 1)
            if index < 3
            else np.full((160, 360), silent_level)
        )
        write_png(tmp_path / f"ride/ride_{index}.png", np.uint8(levels))
    subset = BenchmarkSubset.read("avsbench-ms3", dataset_roots["avsbench"])
    assert score_predictions(subset, tmp_path)[0].metrics["mIoU"] == 1


@pytest.mark.parametrize("counts", [[2, 3], [-2, 57602], "23"])
def test_rle_counts_with_wrong_total_are_rejected(dataset_roots, tmp_path, counts):
    rle = {"size": [160, 360], "counts": counts}
    (tmp_path / "a.json").write_text(
        json.dumps([{"image_id": "v_ride_f_1", "score": 1, "segmentation": rle}])
    )
    with pytest.raises(InputError, match="do not add up"):
        score_predictions(
            BenchmarkSubset.read("jhmdb-sentences", dataset_roots["jhmdb-sentences"]),
            tmp_path,
            missing_is_zero=True,
        )


def test_a2d_missing_mask_file_produces_warning(dataset_roots, tmp_path):
    root = shutil.copytree(dataset_roots["a2d-sentences"], tmp_path / "data")
    (root / "text_annotations/a2d_annotation_with_instances/-ride/00002.h5").unlink()
    assert "has 1 of 2 mask files" in BenchmarkSubset.read("a2d-sentences", root).videos[0].warning
