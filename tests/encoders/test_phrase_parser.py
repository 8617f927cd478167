import pytest

from refseg_encoders.text.phrase_parser import (
    extract_head_phrase,
    extract_landmark_phrase,
    extract_target_phrases,
)


@pytest.mark.parametrize(
    ("sentence", "head"),
    [
        ("a man riding a scooter", "a man"),
        ("The cup next to the laptop", "the cup"),
        ("the dog, which is asleep", "the dog"),
        ("the running dog", "the running dog"),
        ("a tall building behind the tree", "a tall building"),
        ("the wooden dining table by the wall", "the wooden dining table"),
        ("a red racing car", "a red racing car"),
        ("a camel walking", "a camel"),
        ("a girl holding flowers", "a girl"),
        ("a cute sleeping cat", "a cute sleeping cat"),
        ("the fast moving car on the left", "the fast moving car"),
        ("in the middle is a goldfish", "in the middle is a goldfish"),
        ("a car driving away.", "a car"),
        ("the red car", "the red car"),
    ],
)
def test_head_phrase_ends_before_preposition_or_verb(sentence, head):
    assert extract_head_phrase(sentence) == head


@pytest.mark.parametrize(
    ("sentence", "description", "noun"),
    [
        ("the boy's red hat", "a red hat", "a hat"),
        ("the second green bottle from the left", "a green bottle", "a bottle"),
        ("the licence plate of the car", "a licence plate", "a licence plate"),
        ("a plate of food", "a plate of food", "a plate of food"),
        ("all of the white cups", "white cups", "cups"),
        ("the kite that\u2019s rising", "a kite", "a kite"),
        ("the right-hand orange", "an orange", "an orange"),
        ("the orange next to the banana", "an orange", "an orange"),
        ("the traffic light on the left", "a traffic light", "a traffic light"),
        ("her left hand", "a hand", "a hand"),
        ("left", "left", "left"),
    ],
)
def test_target_phrases_drop_selectors_and_colors(sentence, description, noun):
    assert extract_target_phrases(sentence) == (description, noun)


@pytest.mark.parametrize(
    ("sentence", "landmark"),
    [
        ("the cup to the left of the laptop", "a laptop"),
        ("a man riding a scooter", "a scooter"),
        ("The plant with a blue pot.", "a blue pot"),
        ("the car that drives away from the camera", ""),
        ("the person on the right", ""),
    ],
)
def test_landmark_phrase_is_first_object_after_target(sentence, landmark):
    assert extract_landmark_phrase(sentence) == landmark
