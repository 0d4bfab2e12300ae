"""Names for the class slots of another project's checkpoint. In both projects, a slot is its category id less one."""

from collections.abc import Callable, Sequence

from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.ids import Id

Categories = tuple[Sequence[str], Sequence[Id]]  # a dataset's class names, and the id of each

COCO_CLASSES = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,"  # noqa: SIM905  (ten ids a line)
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
    slots: int, obj_list: Sequence[str] | None, dataset: Callable[[], Categories]
) -> tuple[str, ...] | None:
    """From `obj_list`, COCO or the dataset: the first whose classes fill the slots."""
    if obj_list is not None and len(obj_list) == slots:
        return tuple(map(normalize_class_name, obj_list))
    if slots == len(COCO_CLASSES):
        return COCO_CLASSES
    names, ids = dataset()
    by_id = dict(zip(map(str, ids), names, strict=True))
    slot_ids = [str(slot + 1) for slot in range(slots)]
    if slot_ids[-1] in by_id and by_id.keys() <= set(slot_ids):
        return tuple(by_id.get(each, "") for each in slot_ids)
    return tuple(names) if len(names) == slots else None
