import csv
from dataclasses import replace

import pytest
import yaml
from pycocotools.coco import COCO

import refseg
from refseg import InputError
from refseg.batch.rows import read_rows

VALID_CSV = "video,prompt,label\na.mp4,the dog,dog\nb c.mp4,a café sign,\n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace(",", ";").replace("\n", "\r\n;;\r\n"),
        "My jobs\n\n" + VALID_CSV.replace(",", "\t").replace("video\tprompt", " VIDEO\tPrompt "),
        'label,notes,prompt,video\ndog,,"the dog",a.mp4\n,x,a café sign,b c.mp4',
    ],
)
def test_read_rows_accepts_csv_dialects(tmp_path, text):
    (tmp_path / "jobs.csv").write_bytes(text.encode())
    assert [
        (row.video, row.prompt, row.label, row.message) for row in read_rows(tmp_path / "jobs.csv")
    ] == [
        ("a.mp4", "the dog", "dog", ""),
        ("b c.mp4", "a café sign", "a café sign", ""),
    ]


def test_read_rows_reports_quoting_and_encoding_errors(tmp_path):
    (file := tmp_path / "jobs.csv").write_text('video,prompt\na,big, red car\nb,"a dog\nc,a cat\n')
    assert ["quot" in row.message for row in read_rows(file)] == [True, True]
    file.write_bytes(VALID_CSV.encode("cp1252"))
    with pytest.raises(InputError, match="UTF-8"):
        read_rows(file)


@pytest.fixture
def shared_models(segmenter, fast_preset, sparse_proposals, monkeypatch):
    """Makes the command reuse the session's segmenter, so that no model is loaded twice."""
    monkeypatch.setattr("refseg.distributed.processes.Segmenter", lambda **_: segmenter)


def test_batch_continues_after_failed_rows_and_resumes(
    tmp_path, run_cli, write_video, two_object_image, segmenter, shared_models, monkeypatch
):
    write_video(tmp_path / "both.mp4", [two_object_image] * 3)
    write_video(tmp_path / "one.mp4", [two_object_image[:, :224]] * 3)
    (table_path := tmp_path / "jobs.csv").write_text(
        "video,prompt,label\nboth.mp4,the woman,person\nmissing.mp4,a cat\nboth.mp4,??\n"
        "both.mp4,=the motorcycle,bike\none.mp4,a giraffe\none.mp4,the woman,person\n"
    )
    command = (
        "batch",
        table_path,
        "-o",
        (output_directory := tmp_path / "out"),
        "--quality",
        "fast",
        "--every",
        2,
    )
    status, _, stderr = run_cli(*command, "--dataset", "coco")
    assert status == 2 and "2 of 6 rows failed" in stderr

    def read_csv(file):
        return list(csv.DictReader((output_directory / file).read_text("utf-8-sig").splitlines()))

    report = read_csv("report.csv")
    assert [row["status"] for row in report] == [
        "found",
        "failed",
        "failed",
        "found",
        "not found",
        "found",
    ]
    assert "does not exist" in report[1]["message"] and report[3]["prompt"] == "'=the motorcycle"
    assert (output_directory / report[3]["masks"] / "00002.png").exists()
    assert read_csv("coco/review.csv")[0]["prompt"] == "a giraffe"
    coco = COCO(output_directory / "coco/instances.json")
    assert [item["name"] for item in coco.cats.values()] == ["person", "bike", "a giraffe"]
    images = [item["file_name"] for item in coco.imgs.values()]
    assert [name[:3] + name[-5] for name in images] == ["one0", "one2", "bot0", "bot2"]
    assert all((output_directory / "coco/images" / name).exists() for name in images)
    bike_masks = [coco.annToMask(item) for item in coco.loadAnns(coco.getAnnIds(catIds=2))]
    assert len(coco.anns) == 6 and [mask[95, 355] for mask in bike_masks] == [1, 1]

    monkeypatch.setattr("refseg.clip.Clip.stream_prepared", None)  # Fails if tracking runs again.
    assert run_cli(*command, "--dataset", "yolo")[0] == 2 and read_csv("report.csv") == report
    assert (
        len(list(output_directory.glob("yolo/labels/*.txt")))
        == len(list(output_directory.glob("yolo/images/*")))
        == 4
    )
    assert yaml.safe_load((output_directory / "yolo/data.yaml").read_text())["names"][1] == "bike"

    result_directory = output_directory / report[0]["masks"].partition("/masks/")[0]
    woman, motorcycle = refseg.load(result_directory)
    clip = segmenter.open(tmp_path / "both.mp4")
    clip.save([woman, replace(motorcycle, instances=())], result_directory, overwrite=True)
    run_cli(*command, "--dataset", "coco")
    assert read_csv("report.csv")[3]["status"] == "not found"
    assert len(COCO(output_directory / "coco-2/instances.json").anns) == 4


def test_one_sentence_under_two_labels_gives_two_classes(
    tmp_path, run_cli, write_video, two_object_image, shared_models, monkeypatch
):
    write_video(tmp_path / "one.mp4", [two_object_image[:, :224]] * 3)
    table = "video,prompt,label\none.mp4,the woman,person\none.mp4,the woman,{}\n"
    (table_path := tmp_path / "jobs.csv").write_text(table.format("astronaut"))
    command = "batch", table_path, "--quality", "fast", "-o", tmp_path / "out"
    assert run_cli(*command)[0] == 0
    [result_directory] = tmp_path.glob("out/videos/*")
    assert [track.label for track in refseg.load(result_directory)] == ["person", "astronaut"]

    monkeypatch.setattr("refseg.clip.Clip.stream_prepared", None)  # Fails if tracking runs again.
    table_path.write_text(table.format("pilot"))
    assert run_cli(*command)[0] == 0
    report = csv.DictReader((tmp_path / "out/report.csv").read_text("utf-8-sig").splitlines())
    assert [row["masks"][-7:] for row in report] == ["masks/0", "masks/1"]
    run_cli(
        "export", tmp_path / "one.mp4", result_directory, "--export", "coco", "-o", tmp_path / "a"
    )
    coco = COCO(tmp_path / "a/exports/coco.json")
    assert [item["name"] for item in coco.cats.values()] == ["person", "pilot"]
    assert [len(coco.getAnnIds(catIds=category_id)) for category_id in (1, 2)] == [3, 3]
