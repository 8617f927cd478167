import io
import json
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import refseg

WOMAN_PIXEL, MOTORCYCLE_PIXEL = (150, 80), (95, 355)


@pytest.fixture(scope="module")
def shared_page(open_page, video):
    with open_page(video) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """Most tests share one session, because building a scene takes seconds."""
    yield shared_page
    while count := shared_page.locator("#timeline .track").count():
        press_button(shared_page, "Remove object")
        expect(shared_page.locator("#timeline .track")).to_have_count(count - 1)


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_status(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def submit_text(page, sentence):
    count = page.locator("#timeline .track").count()
    page.get_by_placeholder("What do you want to select?").fill(sentence)
    press_button(page, "Find it")
    expect(page.locator("#timeline .track")).to_have_count(count + 1)


def click_pixel(page, mode, pixel):
    page.get_by_label(mode, exact=True).check()
    box = (image := page.locator("#frame img")).bounding_box()
    scale = min(box["width"] / 520, box["height"] / 224, 1)
    image.click(
        position={
            "x": box["width"] / 2 + scale * (pixel[1] - 260),
            "y": box["height"] / 2 + scale * (pixel[0] - 112),
        }
    )


def download_file(page, title, name):
    press_button(page, title)
    link = page.locator(f'#download a[download="{name}"]')
    expect(link).to_be_visible()
    with page.expect_download() as download_info:
        link.click()
    return download_info.value.path()


def test_explain_button_shows_attributions(page):
    submit_text(page, "the <b>woman</b>")
    press_button(page, "Why this answer?")
    expect(page.locator("#explanation mark")).to_have_text(["the", "<b>woman</b>"])
    expect(page.locator("#explanation")).to_contain_text("(chosen)")
    expect(page.locator("#explanation")).to_contain_text("rests on appearance")


def get_masked_objects(page):
    """Whether the woman and the motorcycle are masked on the last frame of the first prompt."""
    png = ZipFile(download_file(page, "Mask PNGs", "masks.zip")).read("0/00003.png")
    mask = np.array(Image.open(io.BytesIO(png)))
    return bool(mask[WOMAN_PIXEL]), bool(mask[MOTORCYCLE_PIXEL])


def test_text_prompt_exports_every_format_and_restores(page):
    submit_text(page, "the motorcycle")
    expect_status(page, "Found it")
    assert get_masked_objects(page) == (False, True)
    for name, (path, _, title, *_) in list(refseg.EXPORTS.items())[1:]:
        file = download_file(page, title, path.rpartition("/")[2] if "." in path else f"{name}.zip")
        if path.endswith((".mp4", ".mov", ".webm")):
            with av.open(file) as container:
                assert len(list(container.decode(video=0))) == 4 and container.streams.audio
        elif "." in path:
            assert "the motorcycle" in file.read_text("utf-8")
        else:
            assert (
                sum(
                    member.endswith((".png", ".jpg", ".exr")) for member in ZipFile(file).namelist()
                )
                == 4
            )

    result = download_file(page, "Result, to reopen", "refseg-result.zip")
    assert json.load(io.BytesIO(ZipFile(result).read("result.json")))["prompts"][0]["found"]
    press_button(page, "Remove object")
    expect_status(page, "Removed")
    with page.expect_file_chooser() as chooser:
        press_button(page, "Reopen a result")
    chooser.value.set_files(result)
    expect(page.locator("#timeline")).to_contain_text("the motorcycle")


def test_not_found_is_reported_and_prompt_is_escaped(page):
    submit_text(page, "a <b>giraffe</b> ${1+1}")
    expect_status(page, "Not found")
    expect(page.locator("#timeline")).to_contain_text("a <b>giraffe</b> ${1+1} (not found)")
    press_button(page, "Object blurred")
    expect_status(page, "no blurred video")


def test_speech_prompt_accepts_microphone_and_file(page, recording):
    page.get_by_role("button", name="Say it instead").click()
    page.locator("#speech").get_by_role("button", name="Record", exact=True).click()
    page.wait_for_timeout(4000)
    page.locator("#speech").get_by_role("button", name="Stop", exact=True).first.click()
    expect(page.locator("#timeline")).to_contain_text("woman on the left")
    assert (
        "woman on the left" in page.get_by_placeholder("What do you want to select?").input_value()
    )
    assert get_masked_objects(page) == (True, False)
    page.locator("#speech").get_by_label("Upload file").click()
    page.locator("#speech input[type=file]").set_input_files(recording)
    expect(page.locator("#timeline .track")).to_have_count(2)


def test_sound_prompt_masks_source(page):
    press_button(page, "What is making the sound?")
    expect(page.locator("#timeline")).to_contain_text("heard: engine")
    assert get_masked_objects(page) == (False, True)


def test_alternative_correction_and_undo_change_mask(page):
    submit_text(page, "the motorcycle")
    page.locator("#alternatives button", has_text="person").first.click()
    expect(page.locator("#alternatives")).not_to_contain_text("person")
    expect_status(page, "Found it")
    assert get_masked_objects(page) == (True, False)
    click_pixel(page, "This", MOTORCYCLE_PIXEL)
    expect_status(page, "Corrected")
    assert get_masked_objects(page) == (False, True)
    press_button(page, "Undo")
    expect_status(page, "Undone")
    assert get_masked_objects(page) == (True, False)


def test_second_session_is_isolated_and_can_cancel(
    page, open_page, write_video, two_object_image, tmp_path
):
    submit_text(page, "the motorcycle")
    with open_page() as other:
        (tmp_path / "bad.mp4").write_text("not a video")
        other.locator("#video input[type=file]").set_input_files(tmp_path / "bad.mp4")
        expect_status(other, "bad.mp4")
        assert "refseg-" not in other.locator("#status").inner_text()
        press_button(other, "Try the sample")
        expect_status(other, "Finding objects")
        press_button(other, "Cancel")
        expect_status(other, "Cancelled")
        click_pixel(other, "Select it", (112, 260))
        expect_status(other, "Tracking")
        press_button(other, "Cancel")
        expect_status(other, "Cancelled")
        assert "motorcycle" not in other.content() and not other.locator("#timeline .track").count()
    assert get_masked_objects(page) == (False, True)
