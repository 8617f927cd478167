import pytest

from refseg_encoders.text.text_normalization import strip_request


@pytest.mark.parametrize(
    "template",
    [
        "Where is {}",
        "please show me {}",
        "OK, now outline {}",
        "Fine, {}",
        "Could you cut out {} for me?",
        "I\u2019d like a mask of {}, thanks.",
        "mask {} in every frame",
        "Remove {} from this video!",
    ],
)
@pytest.mark.parametrize("description", ["the mask", "the man who is riding the horse"])
def test_strip_request_removes_request_wording(template, description):
    assert strip_request(template.format(description)) == description


@pytest.mark.parametrize(
    "sentence",
    [
        "behind the motorcycle",
        "holding a bat",
        "half the pizza",
        "not the driver",
        "zebra, the left one",
        "chair the man is sitting on",
        "segment of an orange",
        "the mask of the skier",
        "the woman in the frame",
        "ball the dog chases",
        "man, a red hat on his head",
        "a mask around his neck",
        "track in the snow",
        "find",
        "please",
    ],
)
def test_strip_request_keeps_descriptive_words(sentence):
    assert strip_request(sentence) == sentence


@pytest.mark.parametrize("verb", ["outline", "mask", "Blur"])
@pytest.mark.parametrize("description", ["the left one", "his face", '"the man sitting down"'])
def test_strip_request_removes_known_verb_before_any_description(verb, description):
    assert strip_request(f"{verb} {description}") == description
