import numpy as np
import pytest
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FT2Font

from efficientdet.common.drawing import PANEL_SIZE, class_color, draw_boxes, draw_gt_and_predictions


def black(width, height):
    return np.zeros((height, width, 3), np.uint8)


def test_a_box_is_outlined_in_its_class_color_on_a_copy():
    pixels = black(200, 100)
    drawn = np.asarray(draw_boxes(pixels, [[20, 40, 120, 90]], ["cell"], [3]))
    assert tuple(drawn[70, 20]) == tuple(drawn[90, 70]) == class_color(3)
    assert drawn[30:40, 20:40].any(), "the caption sits above the box"
    assert not drawn[45:85, 25:115].any() and not pixels.any()


def test_eighty_classes_have_eighty_colors():
    assert len(set(map(class_color, range(80)))) == 80


def test_lines_and_captions_grow_with_the_image():
    def drawn_fraction(side):
        return (
            np.asarray(draw_boxes(black(side, side), [np.array([1, 1, 3, 3]) * side / 4], ["cell"], [0])).any(2).mean()
        )

    assert drawn_fraction(3000) == pytest.approx(drawn_fraction(600), rel=0.3)


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 3), (64, 64)])
def test_unusual_images_boxes_and_names_are_drawn(size):
    boxes = [[-5, -5, 1e9, 1e9], [2, 2, 2, 2], [9, 9, 1, 1]]
    names = ["a\nb\0", "x" * 5000, "\udcff"]
    image = draw_gt_and_predictions(black(*size), boxes, [0, 1, 2], boxes, [0, 1, 2], [0.9, 0.8, 0.7], names)
    assert max(image.size) >= PANEL_SIZE


def test_names_in_other_scripts_are_not_identical_empty_squares():
    def drawn(name):
        return draw_boxes(black(300, 300), [[20, 100, 200, 200]], [name], [0]).tobytes()

    assert drawn("ЖЖ") != drawn("ЩЩ")
    if any(FT2Font(file).get_char_index(ord("猫")) for file in findSystemFonts() if "CJK" in file):
        assert drawn("猫") != drawn("犬")
