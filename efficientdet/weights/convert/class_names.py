"""Class names for the checkpoints of YAED and effdet, which store none. Their label is the category id minus 1."""

from collections.abc import Callable, Sequence

from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.index.ids import Id

Categories = tuple[Sequence[str], Sequence[Id]]  # a dataset's class names, and the id of each

COCO_CLASSES = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,"  # noqa: SIM905  (ten ids per line)
    "fire hydrant,,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,"
    "cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,"
    "skateboard,surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,"
    "bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,"
    "cake,chair,couch,potted plant,bed,,dining table,,,toilet,"
    ",tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,"
    "sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush".split(",")
)


def infer_class_names(
    num_classes: int, obj_list: Sequence[str] | None, load_categories: Callable[[], Categories]
) -> tuple[str, ...] | None:
    """Return the names from the first of `obj_list`, COCO and the dataset that fits, or None if none of them does.

    Args:
        num_classes: The number of classes that the checkpoint predicts.
        obj_list: The class names in the project file, if it has any.
        load_categories: Returns the dataset's categories. It is only called if they are needed.
    """
    if obj_list is not None and len(obj_list) == num_classes:
        return tuple(map(normalize_class_name, obj_list))
    if num_classes == len(COCO_CLASSES):
        return COCO_CLASSES
    names, ids = load_categories()
    name_by_id = dict(zip(map(str, ids), names, strict=True))
    trained_ids = [str(label + 1) for label in range(num_classes)]
    if trained_ids[-1] in name_by_id and name_by_id.keys() <= set(trained_ids):
        return tuple(name_by_id.get(category_id, "") for category_id in trained_ids)
    return tuple(names) if len(names) == num_classes else None
