import numpy as np
import pytest
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FT2Font

from efficientdet.common.drawing import (
    PANEL_SIZE,
    class_color,
    crop_window,
    draw_boxes,
    draw_gt_and_predictions,
    draw_view,
)


def black(width, height):
    return np.zeros((height, width, 3), np.uint8)


def test_a_box_is_outlined_in_its_class_color_on_a_copy():
    pixels = black(200, 100)
    drawn = np.asarray(draw_boxes(pixels, [[20, 40, 120, 90]], ["cell"], [3]))
    assert tuple(drawn[70, 20]) == tuple(drawn[90, 70]) == class_color(3)
    assert drawn[30:40, 20:40].any(), "the caption sits above the box"
    assert not drawn[45:85, 25:115].any() and not pixels.any()


def test_a_caption_moves_or_is_left_out_to_keep_its_neighbors_visible():
    def view(pixels, boxes, captions, labels):
        return draw_view(pixels, np.array(boxes), captions, [(255, 0, 0)] * len(labels), 300)

    def caption_pixels(*neighbors, draw=view):
        boxes = [[100, 100, 120, 120], *neighbors]
        drawn, plain = (
            np.asarray(draw(black(300, 300), boxes, [caption] + [""] * len(neighbors), [0] * len(boxes)))
            for caption in ("a long name", "")
        )
        return (drawn != plain).any(axis=2)

    above, below = [100, 80, 120, 100], [100, 120, 120, 140]
    assert caption_pixels()[:100].any()
    assert caption_pixels(above)[120:].any() and not caption_pixels(above)[:120].any()
    assert not caption_pixels(above, below).any()
    assert caption_pixels(above, below, draw=draw_boxes).any(), "the images of predict have no legend"


def test_a_crop_shows_its_box_with_context_and_stays_inside_the_image():
    pixels = black(1000, 400)
    pixels[380:, 980:] = 255
    box = np.array([[980.0, 380, 1000, 400]])
    window = crop_window(box, 1000, 400)
    assert window.tolist() == [952, 352, 1000, 400]
    drawn = np.asarray(draw_view(pixels, box, [""], [(255, 0, 0)], 240, window))
    assert [drawn[200, x].tolist() for x in (100, 140, 200)] == [[0, 0, 0], [255, 0, 0], [255, 255, 255]]
    neighbor = np.asarray(draw_view(black(1000, 400), box - 40, [""], [(255, 0, 0)], 240, window))
    assert neighbor[20, 40, 0] == 255 and neighbor[20, 0, 0] == 0, "a box that leaves the crop stays open"
    assert crop_window(np.array([[-1e300, 0, 1e300, 5]]), 1000, 400).tolist() == [0, 0, 1000, 400]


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
