"""`refseg eval`, with the real models."""

import json
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest
from scipy.io import wavfile

from refseg.evaluation.systems import VideoPredictor

pytestmark = pytest.mark.usefixtures("sparse_proposals")


def read_metrics(directory, protocol_index=0):
    report = json.loads((directory / "report.json").read_text())["protocols"][protocol_index]
    metrics = {name: system["figures"] for name, system in report["systems"].items()}
    return report["samples"], metrics


@pytest.mark.parametrize(
    ("name", "sample_count", "metric", "control"),
    [
        ("ref-youtube-vos", 2, "J", "sentence-blind"),
        ("ref-davis17", 8, "J", "sentence-blind"),
        ("davis17", 2, "J", "first mask held still"),
        ("mevis", 1, "J", None),
        ("a2d-sentences", 3, "mean IoU", "sentence-blind"),
        ("jhmdb-sentences", 2, "mean IoU", None),
        ("avsbench-s4", 1, "plain IoU", "muted"),
        ("avsbench-ms3", 1, "plain IoU", "sound-blind"),
    ],
)
def test_eval_beats_controls_and_matches_score_command(
    run_cli, dataset_roots, tmp_path, name, sample_count, metric, control
):
    status, stdout, stderr = run_cli(
        "eval", name, dataset_roots[name], "-o", tmp_path, "--limit", 1
    )
    assert status == 0, stderr
    actual_count, systems = read_metrics(tmp_path)
    # An off-by-one frame index would put the motorcycle's IoU below 0.5.
    assert actual_count == sample_count and systems["refseg"][metric] > 0.75
    assert not control or systems[control][metric] < systems["refseg"][metric] - 0.15
    assert "not comparable" in stdout and "<img" in (tmp_path / "worst.html").read_text()
    predictions = tmp_path / "predictions"
    _, score_stdout, _ = run_cli("score", name, dataset_roots[name], predictions, "--limit", 1)
    assert f"{100 * systems['refseg'][metric]:.1f}" in score_stdout

    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["weights_sha256"]["facebook/sam2.1-hiera-tiny"]) == 64
    assert name == "davis17" or (report["trained_on"] and systems["best candidate"][metric] > 0.45)
    if name == "ref-davis17":
        assert read_metrics(tmp_path, 1)[1]["refseg"]["J&F"] > 0.75 and "ReferFormer's" in stdout
    last_entries = {"ref-youtube-vos": "Annotations/ride/1/00010.png", "mevis": "ride/0/00002.png"}
    if name in last_entries:
        assert ZipFile(tmp_path / "submission-part.zip").namelist()[-1] == last_entries[name]


def test_eval_recordings_replace_text_prompts(run_cli, dataset_roots, synthesize_voice, tmp_path):
    (recordings := tmp_path / "recordings").mkdir()
    root = dataset_roots["ref-youtube-vos"]
    command = "eval", "ref-youtube-vos", root, "--recordings", recordings
    wavfile.write(recordings / "ride_0.wav", 16000, synthesize_voice("Find the motorcycle."))
    assert "lacks the recordings ride_1" in run_cli(*command)[2]
    wavfile.write(recordings / "ride_1.wav", 16000, 0 * synthesize_voice("Find the motorcycle."))
    _, stdout, _ = run_cli(*command, "--no-controls", "-o", tmp_path / "out")
    assert 0.37 < read_metrics(tmp_path / "out")[1]["refseg"]["J"] <= 0.5
    assert "no speech heard" in stdout


def test_eval_resumes_after_interrupt_and_matches_two_process_run(
    run_cli, dataset_roots, tmp_path, monkeypatch
):
    video_names, predict_targets = [], VideoPredictor.predict_targets

    def interrupt_second_call(self, *arguments):
        video_names.append(self._video.name)
        if len(video_names) == 2:
            raise KeyboardInterrupt
        return predict_targets(self, *arguments)

    monkeypatch.setattr(VideoPredictor, "predict_targets", interrupt_second_call)
    root = dataset_roots["davis17"]
    command = ["eval", "davis17", root, "--no-controls", "--device", "cpu", "-o"]
    assert run_cli(*command, tmp_path / "one")[0] and not (tmp_path / "one/report.json").exists()
    assert run_cli(*command, tmp_path / "one")[0] == 0 and video_names == ["ride", "back", "back"]
    status, _, stderr = run_cli(*command, tmp_path / "one", "--quality", "fast")
    assert status == 2 and "other settings" in stderr

    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--local-addr=127.0.0.1", "-m", "refseg", *command, tmp_path / "two"]
    process = subprocess.run(launch, capture_output=True, text=True)
    assert process.returncode == 0 and process.stdout.count("Protocol") == 1, process.stderr
    resumed, distributed = (read_metrics(tmp_path / name)[1]["refseg"] for name in ("one", "two"))
    assert resumed == pytest.approx(distributed, abs=0.002)


@pytest.mark.parametrize(
    ("name", "missing_file"),
    [
        ("ref-davis17", "DAVIS/JPEGImages/480p/ride/00002.jpg"),
        ("davis17", "DAVIS/ImageSets/2017/val.txt"),
        ("ref-youtube-vos", "valid/JPEGImages/ride/00005.jpg"),
        ("a2d-sentences", "Release/clips320H/-ride.mp4"),
        ("jhmdb-sentences", "puppet_mask/go/ride/puppet_mask.mat"),
        ("avsbench-ms3", "Multi-sources/ms3_data/audio_wav/test/ride.wav"),
    ],
)
def test_eval_missing_dataset_file_is_named_in_error(
    run_cli, dataset_roots, tmp_path, name, missing_file
):
    root = shutil.copytree(dataset_roots[name], tmp_path / "data")
    (root / missing_file).unlink()
    status, _, stderr = run_cli("eval", name, root, "-o", tmp_path / "out")
    assert status == 2 and str(root / missing_file) in stderr and not (tmp_path / "out").exists()
