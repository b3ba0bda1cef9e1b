"""The confusion matrix, the gallery of mistakes and drawn boxes can be read."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from raydet.reporting import confusion, drawing
from raydet.reporting.analysis import analyse
from raydet.tasks.colours import colour
from tests.support.scored import scored, val_of

CAT, DOG = 0, 1
AT_A_HALF = {"cat": 0.5, "dog": 0.5}
COLOURS = st.tuples(*[st.integers(0, 255)] * 3)


def test_a_row_is_the_true_class_and_a_class_that_is_only_predicted_has_its_column():
    val = val_of([[(CAT, [0, 0, 40, 40]), (CAT, [100, 0, 40, 40])]], ["cat", "dog"])
    table = confusion.as_table(analyse(scored(val, [[0, 0, 0, 40, 40, 0.9, DOG]]), AT_A_HALF))
    assert table["columns"] == ["cat", "dog", "background (missed)"]
    rows = {name: [cell.count for cell in cells] for name, cells in table["rows"]}
    assert rows == {"cat": [0, 1, 1], "dog": [0, 0, 0], "background (false alarm)": [0, 0, 0]}


@pytest.mark.parametrize(("classes", "rows"), [(3, 4), (31, 32), (320, 42)])
def test_the_matrix_loses_no_count_and_shows_the_worst_confusion_among_any_number_of_classes(classes, rows):
    matrix = np.diag([100] * classes + [0])
    matrix[:-1, -1] = 1
    matrix[-2, -3] = 7
    names = [f"class {label}" for label in range(classes)]
    entry = confusion.condensed(matrix, names) | {"classes": []}
    cells = {(name, cell.column): cell.count for name, row in confusion.as_table(entry)["rows"] for cell in row}
    assert (len(cells), sum(cells.values())) == (rows**2, matrix.sum())
    assert cells[names[-1], names[-2]] == 7
    assert entry["most_confused"] == [[names[-1], names[-2], 7]]


def test_an_object_with_many_wrong_boxes_is_shown_once():
    val = val_of([[(CAT, [0, 0, 40, 40]), (DOG, [100, 0, 40, 40])]])
    on_the_cat = [[0, 0, 0, side, side, 0.9, label] for side in (40, 38, 20) for label in (CAT, DOG)]
    on_nothing = [[0, 0, 300, side, side, 0.9, label] for side in (40, 25) for label in (CAT, DOG)]
    found = analyse(scored(val, on_the_cat + on_nothing), AT_A_HALF)
    assert sum(found["mistakes"].values()) == 10
    assert [example["kind"] for example in found["examples"]] == ["wrong_class", "false_alarm", "miss"]


def test_one_image_does_not_crowd_out_the_others():
    crowded = [(CAT, [20 * place, 0, 10, 10]) for place in range(20)]
    val = val_of([crowded, *[[(CAT, [0, 0, 10, 10])]] * 8])
    examples = analyse(scored(val, [[0, 0, 0, 10, 10, 0.1, CAT]]), AT_A_HALF, examples=10)["examples"]
    assert Counter(example["image"] for example in examples) == {0: 2} | dict.fromkeys(range(1, 9), 1)


def contrast(first, second):
    """As the Web Content Accessibility Guidelines define it."""
    values = np.array([first, second]) / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ (0.2126, 0.7152, 0.0722))
    return (lighter + 0.05) / (darker + 0.05)


@given(COLOURS, st.sampled_from([(20, 20, 40, 40), (0, 0, 60, 60), (-9, -9, 99, 99)]))
def test_each_side_of_a_box_shows_on_a_background_of_its_own_colour(background, corners):
    picture = Image.new("RGB", (60, 60), background)
    drawing.outline(picture, [(corners, background, 2)])
    pixels = np.array(picture)
    for towards_a_side in (pixels[30, :30], pixels[30, 30:], pixels[:30, 30], pixels[30:, 30]):
        assert max(contrast(pixel, background) for pixel in towards_a_side) > 4.5


def test_a_caption_can_be_read_on_every_classs_colour():
    fills = map(colour, range(100))
    assert min(contrast(fill, ImageColor.getrgb(drawing.ink_on(fill))) for fill in fills) > 4.4


def test_a_caption_in_a_corner_stays_within_the_picture():
    def drawn(name):
        return drawing.draw(Image.new("RGB", (200, 100)), [drawing.Shape((190, 0, 10, 10), 0)], [name])

    assert drawn("jellyfish 1") != drawn("jellyfish 2")
