"""Reads the benchmarks' annotation files: the official ones, and copies saved by spreadsheets."""

import csv
import io

import pytest

from refseg import InputError
from refseg.datasets.a2d import read_sentences
from refseg.datasets.avsbench import read_ms3, read_s4
from refseg.datasets.davis import ANNOTATION_SETS, read_ref_davis
from refseg.datasets.jhmdb import read_jhmdb
from refseg.datasets.labeled_video import LabeledVideo
from refseg.datasets.ref_youtube_vos import read_ref_youtube_vos
from refseg.storage.input_files import read_table

TABLE = [["video_id", "query"], ["-0cOo", 'a "big" dog, running; fast'], ["b", "a café"]]


def test_official_annotations_have_expected_counts(shared):
    root = shared / "annotations"
    videos = read_ref_youtube_vos(root / "ref-youtube-vos")
    assert (len(videos), sum(len(video.targets) for video in videos)) == (202, 834)
    assert videos[0].fps == 6
    videos = read_jhmdb(root / "jhmdb-sentences")
    assert (len(videos), sum(len(video.targets[0].frame_indices) for video in videos)) == (
        928,
        2784,
    )
    splits = "train", "val", "test"
    assert [len(read_s4(root / "avsbench", split)) for split in splits] == [3452, 740, 740]
    assert [len(read_ms3(root / "avsbench", split)) for split in splits] == [296, 64, 64]
    videos = read_ref_davis(shared / "ref-davis17")
    assert (
        sum(len(video.annotation_files) for video in videos),
        sum(len(video.targets) for video in videos),
    ) == (
        822,
        68,
    )


def test_a2d_drops_malformed_row_and_missed_videos(shared):
    directory = shared / "annotations/a2d-sentences/text_annotations"
    names = [name for (name,) in read_table(directory / "a2d_annotation.txt", "video_id")]
    missed_videos = (directory / "a2d_missed_videos.txt").read_text().split()
    sentences = read_sentences(directory)
    assert len(names) == 6655
    assert sum(map(len, sentences.values())) == sum(name not in missed_videos for name in names) - 1
    assert [key for key, _ in sentences["T6bNPuKV-wY"]] == [0, 1, 2, 3]


def format_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        format_csv(TABLE),
        "\ufeff" + format_csv(TABLE, delimiter=";", quoting=csv.QUOTE_ALL),
        "sep=\t\n"
        + format_csv(
            [["Sentences"], [], ["Video ID", " QUERY"], *TABLE[1:], ["", ""]], delimiter="\t"
        ),
        format_csv([[query, "", name] for name, query in TABLE], lineterminator="\r"),
    ],
)
def test_read_table_accepts_csv_dialects(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert read_table(tmp_path / "table.csv", "video_id", "query") == TABLE[1:]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            format_csv(TABLE).replace("-0cOo", "#NAME?").encode(),
            "line 2: a spreadsheet took a name",
        ),
        (format_csv(TABLE).encode("utf-16"), "not a CSV table in UTF-8"),
        (b"video_id,query\na,one,two\n", "line 2: more cells"),
        (b"a,b\n", "no header with the columns video_id, query"),
    ],
)
def test_read_table_reports_malformed_csv(tmp_path, contents, message):
    (tmp_path / "table.csv").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "table.csv", "video_id", "query")


def test_ref_davis_handles_misspelled_names_encodings_and_id_order(tmp_path):
    lines = [
        b'motor-bike 2 "b"\nmotor-bike 10 "a  bike"\ntraining-video 1 "x"\n',
        b'\xef\xbb\xbfmotorbike\t2\t"a rider "\r\n\r\n',
        b'motorbike 1 "a caf\xe9 racer"',
        b'training-video 1 "y"',
    ]
    for directory in ("DAVIS/ImageSets/2017", "davis_text_annotations"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "DAVIS/ImageSets/2017/val.txt").write_text("motorbike\n")
    for name, line in zip(ANNOTATION_SETS, lines, strict=True):
        (tmp_path / f"davis_text_annotations/Davis17_{name}.txt").write_bytes(line)
    [video] = read_ref_davis(tmp_path)
    targets = [(target.name, target.object_ids, target.text) for target in video.targets]
    assert targets[:3] == [("0", (10,), "a bike"), ("4", (2,), "b"), ("1", (2,), "a rider")]
    assert len(targets) == 4 and targets[3][2] == "a café racer"


def test_labeled_video_rejects_path_traversal_in_name():
    with pytest.raises(InputError, match="cannot be the name"):
        LabeledVideo("../up", [], [], [])
