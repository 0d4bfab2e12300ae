"""A dataset of characters, some of which are mirror images of each other."""

import json

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tests.data.exports import noise


def write_glyphs(folder, glyphs, count=20, val_count=1):
    """Tilted characters of random sizes and colors, with loose boxes. Class N, named cN, draws from `glyphs[N]`."""
    rng = np.random.default_rng(0)
    (folder / "annotations").mkdir()
    for split, num_images in (("train", count), ("val", val_count)):
        (folder / split).mkdir()
        annotations = []
        for number in range(num_images):
            image = noise((64 * len(glyphs), 64), number).point(lambda value: value // 2)
            for label, choices in enumerate(glyphs):
                mask = Image.new("L", (64, 64))
                font = ImageFont.load_default(int(rng.integers(28, 50)))
                ImageDraw.Draw(mask).text((32, 32), rng.choice(list(choices)), 255, font, "mm")
                mask = mask.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
                image.paste(tuple(rng.integers(130, 256, 3).tolist()), (64 * label, 0), mask)
                x1, y1, x2, y2 = (mask.getbbox() + rng.uniform(0, 3, 4) * (-1, -1, 1, 1)).tolist()
                box = [64 * label + x1, y1, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label, "bbox": box})
            image.save(folder / split / f"{number}.jpg")
        coco = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(num_images)],
            "annotations": annotations,
            "categories": [{"id": label, "name": f"c{label}"} for label in range(len(glyphs))],
        }
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    return folder
