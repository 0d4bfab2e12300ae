"""What is particular to labelme, CVAT, Label Studio, Hugging Face and CSV. test_layouts.py has their plain boxes."""

import json

import pytest

from efficientdet.data.formats import open_path
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError
from tests.data import exports as x

DATASET = x.random_dataset(1, (4, 2))
BLANK = x.LabeledImage("a.png", (200, 100), [])


def read(root, file, content, images=(BLANK,)):
    """Return the index and the objects of each image, for a validation split with one annotation file."""
    x.save_all(images, root / "val")
    x.write(root / "val" / file, content if isinstance(content, str) else json.dumps(content))
    index = x.opened(root, "val")
    return index, [objects for _, objects in x.contents(index, "val").values()]


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "circle", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "old polygon", "points": [[1, 9], [5, 2], [8, 4]]},
        {"label": "parts", "shape_type": "polygon", "group_id": 0, "points": [[10, 10], [20, 10], [20, 20]]},
        {"label": "parts", "shape_type": "polygon", "group_id": 0, "points": [[30, 30], [40, 30], [40, 45]]},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
    ]
    index, objects = read(tmp_path, "a.json", {"shapes": shapes, "imagePath": "before renaming.png"})
    assert objects == [[("circle", 45, 45, 55, 55), ("old polygon", 1, 2, 8, 9), ("parts", 10, 10, 40, 45)]]
    assert x.records(index, "not_a_box") == ["val/a.json, object 5 (val/a.png)"]
    assert "nose" not in index.classes


def test_a_damaged_labelme_file_is_named_and_other_json_is_not(tmp_path):
    first = DATASET["train"][1]
    x.write(x.labelme(tmp_path, DATASET) / f"train/{first.stem}.json", "")
    x.write(tmp_path / "train/settings.json", '{"images": ["a.png"], "categories": ["cats"]}')
    index = x.assert_reads(tmp_path, DATASET | {"train": [each for each in DATASET["train"] if each is not first]})
    assert x.warnings_of(index) == {"broken_annotation"}


def test_cvat_shapes_and_declared_classes(tmp_path):
    shapes = (
        '<box label="box" xtl="30" ytl="40" xbr="70" ybr="60" rotation="90.00"/><tag label="night"/>'
        '<ellipse label="ellipse" cx="50" cy="50" rx="20" ry="10" rotation="90"/>'
        '<mask label="mask" rle="0, 12" left="5" top="6" width="4" height="3"/>'
        '<polygon label="polygon" points="1.5,9;5,2;8,4"/><polyline label="box" points="1,1;9,9"/>'
    )
    classes = ("polygon", "unused", "box", "ellipse", "mask")
    index, objects = read(
        tmp_path, "annotations.xml", x.cvat_text(f'<image name="a.png">{shapes}</image>', classes=classes)
    )
    boxes = [("box", 40, 30, 60, 70), ("ellipse", 40, 30, 60, 70), ("mask", 5, 6, 9, 9), ("polygon", 1.5, 2, 8, 9)]
    assert (objects, index.classes, index.category_ids) == ([boxes], classes, (1, 2, 3, 4, 5))


@pytest.mark.parametrize(("name", "first"), [("frame_{:06}.png", 0), ("frame_{:06}.png", 1), ("clip {}.png", 8)])
def test_cvat_tracks_are_interpolated_until_they_leave(tmp_path, name, first):
    frames = [x.LabeledImage(name.format(first + number), (200, 100), []) for number in range(5)]
    keyframes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{left}" ytl="1" xbr="90" ybr="9"/>'
        for frame, outside, left in ((0, 0, 10), (2, 0, 30), (3, 1, 30))
    )
    text = x.cvat_text(f'<track label="cat">{keyframes}</track>', meta="<size>5</size>")
    index, objects = read(tmp_path, "annotations.xml", text, frames)
    assert objects == [*([("cat", left, 1, 90, 9)] for left in (10, 20, 30)), [], []]
    assert x.warnings_of(index) == ({"frame_order"} if first else set())
    with pytest.raises(InputError, match="Save images"):
        read(tmp_path / "other", "annotations.xml", text, [])


def test_keyframes_cannot_ask_for_more_boxes_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("efficientdet.data.formats.cvat.MAX_INTERPOLATED_BOXES", 2)
    frames = [x.LabeledImage(f"frame_{number:06}.png", (40, 40), []) for number in range(5)]
    keyframes = "".join(f'<box frame="{frame}" xtl="1" ytl="1" xbr="9" ybr="9"/>' for frame in (0, 4))
    with pytest.raises(InputError, match="more than the limit of 2 interpolated boxes"):
        read(tmp_path, "annotations.xml", x.cvat_text(f'<track label="cat">{keyframes}</track>'), frames)


def test_label_studio_regions(tmp_path):
    def result(region_id, **value):
        return {"id": region_id, "from_name": "label", "original_width": 200, "original_height": 100, "value": value}

    square = {"x": 10, "y": 10, "width": 10, "height": 20}
    results = [
        result("a", x=50, y=10, width=20, height=10, rotation=90, rectanglelabels=["rotated"]),
        result("b", **square),
        result("b", **square, labels=["separate"]),
        result("c", points=[[10, 50], [20, 40], [30, 60]], polygonlabels=["polygon"]),
        result("d", x=50, y=50, radiusX=10, radiusY=10, ellipselabels=["ellipse"]),
        result("e", choices=["sunny"]),
    ]
    wrong = [result("f", **square, rectanglelabels=["wrong"])]
    annotations = [
        {"result": results, "created_at": "2024-02"},
        {"result": wrong, "created_at": "2024-01"},
        {"result": wrong, "created_at": "2024-03", "was_cancelled": True},
    ]
    tasks = [
        {"data": {"photo": "/data/local-files/?d=my%20set/a.png", "note": "x"}, "annotations": annotations},
        {"data": {"photo": "b.png"}, "annotations": [], "predictions": [{"result": wrong}]},
    ]
    index, objects = read(tmp_path, "project.json", tasks, [BLANK, x.LabeledImage("b.png", (9, 9), [])])
    boxes = [("ellipse", 80, 40, 120, 60), ("polygon", 20, 40, 60, 60), ("rotated", 90, 10, 100, 50)]
    assert objects == [[*boxes, ("separate", 20, 10, 40, 30)]]
    assert not x.warnings_of(index)


def test_hugging_face_classes_without_names_keep_their_numbers(tmp_path):
    objects = [{"bbox": [1, 2, 3, 4], "category_id": 10}, {"bbox": [5, 6, 7, 8], "category_id": 2}]
    index, found = read(tmp_path, "metadata.jsonl", {"file_name": "a.png", "objects": objects})
    assert (index.classes, index.category_ids) == (("2", "10"), (2, 10))
    assert found == [[("10", 1, 2, 4, 6), ("2", 5, 6, 12, 14)]]
    with pytest.raises(InputError, match="line 1: bbox and category must be lists of the same length"):
        read(tmp_path, "metadata.jsonl", {"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], "category": []}})


@pytest.mark.parametrize(
    "text",
    [
        'image_id,width,height,bbox,source\na,200,100,"[10.0, 20.0, 30.0, 40.0]",usask_1',
        "image_name,BoxesString,domain\na,10 20 40 60,1",
        "id,boxes\na,\"[{'x': 10, 'y': 20, 'width': 30, 'height': 40}]\"",
        "sep=;\n;Photo;X;Y;W;H\n\n0;a.png;10,0;20;30;40\n;;;;;\n# the end",
        "file,x,y,w,h\na.png,１０．０,20,30,40\nTotal,10,20,30,40\nExported on Monday",
        "path, x1, y1, x2, y2\rpath, x1, y1, x2, y2\rC:\\me\\a.png, 10, 20, 40, 60\r",
    ],
)
def test_csv_without_a_class_column(tmp_path, text):
    index, objects = read(tmp_path, "boxes.csv", text)
    assert (objects, x.warnings_of(index)) == ([[("object", 10, 20, 40, 60)]], {"no_categories"})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",cat,1,2,3,4", "line 3: has a box, but no image"),
        ("a.png,cat,1,5,2,30,40", "line 3: has 7 cells, but the header has 6"),
        ('a.png,"cat,1,2,3,4\na.png,cat,1,2,3,4\na.png,cat,1,2,3,4\n', "Close its double quotes"),
    ],
)
def test_csv_rows_that_could_be_misread_are_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "boxes.csv", f"file,class,xmin,ymin,xmax,ymax\na.png,cat,1,2,30,40\n{row}")


def test_open_images_uses_the_downloaded_images_and_declares_all_classes(tmp_path):
    x.write(tmp_path / "class-descriptions-boxable.csv", '/m/02,"Dog, big"\n/m/01,Cat\n')
    rows = "a,/m/01,0.1,0.2,0.3,0.5,0\na,/m/01,0,1,0,1,1\n" + "".join(f"{n},/m/02,0,1,0,1,0\n" for n in range(9))
    index, objects = read(tmp_path, "bbox.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n" + rows)
    assert (index.classes, objects) == (("Dog, big", "Cat"), [[("Cat", 20, 30, 40, 50)]])
    assert index.splits["val"].crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("csv, roboflow", "val/_annotations.csv"),
        ("label studio json", "val.json"),
        ("cvat xml", "val/annotations.xml"),
        ("hugging face", "val/metadata.jsonl"),
    ],
)
def test_a_damaged_validation_file_is_not_ignored(tmp_path, layout, file):
    x.write(x.SPLIT_LAYOUTS[layout](tmp_path, DATASET) / file, "[{")
    with pytest.raises(InputError, match=file):
        x.opened(tmp_path)


@pytest.mark.parametrize(
    ("file", "layout"),
    [
        ("annotations/instances_train.json", "COCO"),
        ("train/_annotations.csv", "CSV"),
        ("train/_annotations.createml.json", "CreateML"),
        ("train/metadata.jsonl", "Hugging Face ImageFolder"),
        ("train/annotations.xml", "CVAT XML"),
        ("train.json", "Label Studio JSON"),
        (f"train/{DATASET['train'][0].stem}.json", "labelme"),
        ("ImageSets/Main/train.txt", "Pascal VOC"),
    ],
)
def test_a_file_decides_the_format_and_the_split(tmp_path, file, layout):
    for export in (x.yaed, x.csv_table, x.createml, x.hugging_face, x.cvat_images, x.label_studio, x.labelme, x.voc):
        export(tmp_path, DATASET)
    listing, (source,) = open_path(tmp_path / file)
    raw = source.read(ProblemList(file))
    assert (source.layout, len(raw.boxes)) == (layout, sum(len(each.objects) for each in DATASET["train"]))
    assert {each.name for each in DATASET["train"]} <= {image.rpartition("/")[2] for image in listing.images}


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("via.json", '{"a.png1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("ann/a.png.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely"),
        ("a.json", '{"schema_ref": "darwin-json/2.0", "annotations": []}', "Darwin"),
        ("train.tfrecord", "", "TFRecord"),
        ("boxes.xlsx", "", "save it as CSV"),
        ("label_02/0000.txt", "0 3 Car 0 0 -1.5 58 17 61 20 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n", "KITTI's tracking"),
        ("all.csv", "TRAIN,gs://bucket/a.png,daisy\n", "AutoML CSV without boxes"),
        ("colors.json", '{"images": ["a.png"]}', "no annotations were found"),
        ("logs/state.json", "{oops", "no annotations were found"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "a cat"}', "no annotations were found"),
    ],
)
def test_other_formats_are_named_and_unrelated_files_are_not_blamed(tmp_path, file, text, name):
    with pytest.raises(InputError, match=name):
        read(tmp_path, file, text)


def test_a_lone_surrogate_in_a_class_name_becomes_its_escape(tmp_path):
    index, _ = read(tmp_path, "a.json", {"shapes": [{"label": "a\ud83d", "points": [[1, 1], [9, 9]]}]})
    assert index.classes == ("a\\ud83d",)


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("image,class,x,y,w,h\na.png,cat,0.75,0.5,0.5,0.5", set()),
        ("image,class,x,y,w,h\na.png,cat,0.5,0.25,0.5,0.5", {"box_columns"}),
        ('image,class,bbox\na.png,cat,"[0.5, 0.25, 1, 0.75]"', set()),
        ("File,Label,Left (%),Top (%),Width (%),Height (%)\na.png,cat,50,25,50,50", set()),
        ("image,width,height,class,x,y,width,height\na.png,200,100,cat,100,25,100,50", set()),
        ("image,class,x,y,width,height,width.1,height.1\na.png,cat,100,25,100,50,200,100", set()),
        ("image,class,bbox\na.png,cat,\"{'xmin': 100, 'ymin': 25, 'xmax': 200, 'ymax': 75}\"", set()),
        ("Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n200,100,100,25,200,75,cat,a.png", set()),
    ],
)
def test_csv_units_and_origins(tmp_path, text, warnings):
    index, objects = read(tmp_path, "boxes.csv", text)
    assert (objects, x.warnings_of(index)) == ([[("cat", 100, 25, 200, 75)]], warnings)


def test_a_csv_with_unknown_columns_is_named_and_an_unrelated_one_is_not(tmp_path):
    with pytest.raises(InputError, match="no annotations were found beside"):
        read(tmp_path, "results.csv", "epoch,loss,P,R\n1,0.5,0.2,0.3", [x.LabeledImage("1.png", (9, 9), [])])
    with pytest.raises(InputError, match=r"tabelle.csv: no .* not known: 'Bild,links,oben,rechts,unten'"):
        read(tmp_path, "tabelle.csv", "Bild,links,oben,rechts,unten\na.png,1,2,3,4")


@pytest.mark.parametrize(("key", "name"), [("names", "cat"), ("class_id", "cat"), ("animal", "object")])
def test_hugging_face_classes_are_never_lost_silently(tmp_path, key, name):
    entry = {"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], key: ["cat"]}}
    index, _ = read(tmp_path, "metadata.jsonl", entry)
    assert (index.classes, "no_categories" in x.warnings_of(index)) == ((name,), name == "object")


def test_a_cvat_track_that_stops_without_leaving_is_reported(tmp_path):
    frames = [x.LabeledImage(f"frame_{number:06}.png", (40, 40), []) for number in range(3)]
    track = '<track label="cat"><box frame="{}" outside="0" xtl="1" ytl="1" xbr="9" ybr="9"/></track>'
    index, _ = read(tmp_path, "annotations.xml", x.cvat_text(track.format(0) + track.format(2)), frames)
    assert x.records(index, "unfinished_track") == ["track 1 (cat) ends in frame 0"]
