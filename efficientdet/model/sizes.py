"""The nine sizes of EfficientDet, D0 to D7x. `compound_coef` is an index into `SIZES`."""

from typing import NamedTuple


class ModelSize(NamedTuple):
    """One row of the paper's compound scaling table."""

    name: str
    backbone: str
    image_size: int  # the default width and height of the input
    fpn_channels: int  # also those of the heads
    fpn_layers: int
    head_layers: int
    anchor_scale: float
    weighted_fusion: bool
    num_levels: int  # the number of pyramid levels, starting at P3
    drop_path_rate: float  # for stochastic depth in the backbone


SIZES = (
    ModelSize("D0", "tf_efficientnet_b0", 512, 64, 3, 3, 4.0, True, 5, 0.0),
    ModelSize("D1", "tf_efficientnet_b1", 640, 88, 4, 3, 4.0, True, 5, 0.2),
    ModelSize("D2", "tf_efficientnet_b2", 768, 112, 5, 3, 4.0, True, 5, 0.2),
    ModelSize("D3", "tf_efficientnet_b3", 896, 160, 6, 4, 4.0, True, 5, 0.2),
    ModelSize("D4", "tf_efficientnet_b4", 1024, 224, 7, 4, 4.0, True, 5, 0.2),
    ModelSize("D5", "tf_efficientnet_b5", 1280, 288, 7, 4, 4.0, True, 5, 0.2),
    ModelSize("D6", "tf_efficientnet_b6", 1280, 384, 8, 5, 4.0, False, 5, 0.2),
    ModelSize("D7", "tf_efficientnet_b6", 1536, 384, 8, 5, 5.0, False, 5, 0.2),
    ModelSize("D7x", "tf_efficientnet_b7", 1536, 384, 8, 5, 4.0, False, 6, 0.2),
)
