"""The sizes of EfficientDet: D0 to D7x, and the Lite models, whose operations suit int8 and mobile accelerators."""

from typing import NamedTuple

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LITE_MEAN_STD = (0.5, 0.5, 0.5)


class ModelSize(NamedTuple):
    """One row of the compound scaling table."""

    name: str  # In lower case, it is the value of the setting `model`.
    compound_coef: int | None  # The Lite models have none.
    backbone: str
    image_size: int  # the default width and height of the input
    fpn_channels: int  # also those of the heads
    fpn_layers: int
    head_layers: int
    anchor_scale: float
    weighted_fusion: bool
    num_levels: int  # the number of pyramid levels, starting at P3
    drop_path_rate: float  # for stochastic depth in the backbone

    @property
    def is_lite(self) -> bool:
        """Whether the BiFPN and the heads use ReLU6 instead of SiLU, as the default backbone then does."""
        return self.compound_coef is None

    @property
    def normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and the std of the input that the published weights expect."""
        return (_LITE_MEAN_STD, _LITE_MEAN_STD) if self.is_lite else (IMAGENET_MEAN, IMAGENET_STD)


_TABLE = (
    ModelSize("D0", 0, "tf_efficientnet_b0", 512, 64, 3, 3, 4.0, True, 5, 0.0),
    ModelSize("D1", 1, "tf_efficientnet_b1", 640, 88, 4, 3, 4.0, True, 5, 0.2),
    ModelSize("D2", 2, "tf_efficientnet_b2", 768, 112, 5, 3, 4.0, True, 5, 0.2),
    ModelSize("D3", 3, "tf_efficientnet_b3", 896, 160, 6, 4, 4.0, True, 5, 0.2),
    ModelSize("D4", 4, "tf_efficientnet_b4", 1024, 224, 7, 4, 4.0, True, 5, 0.2),
    ModelSize("D5", 5, "tf_efficientnet_b5", 1280, 288, 7, 4, 4.0, True, 5, 0.2),
    ModelSize("D6", 6, "tf_efficientnet_b6", 1280, 384, 8, 5, 4.0, False, 5, 0.2),
    ModelSize("D7", 7, "tf_efficientnet_b6", 1536, 384, 8, 5, 5.0, False, 5, 0.2),
    ModelSize("D7x", 8, "tf_efficientnet_b7", 1536, 384, 8, 5, 4.0, False, 6, 0.2),
    ModelSize("Lite0", None, "tf_efficientnet_lite0", 320, 64, 3, 3, 3.0, False, 5, 0.0),
    ModelSize("Lite1", None, "tf_efficientnet_lite1", 384, 88, 4, 3, 3.0, False, 5, 0.2),
    ModelSize("Lite2", None, "tf_efficientnet_lite2", 448, 112, 5, 3, 3.0, False, 5, 0.2),
    ModelSize("Lite3", None, "tf_efficientnet_lite3", 512, 160, 6, 4, 4.0, False, 5, 0.2),
    ModelSize("Lite3x", None, "tf_efficientnet_lite3", 640, 200, 6, 4, 3.0, False, 5, 0.2),
    ModelSize("Lite4", None, "tf_efficientnet_lite4", 640, 224, 7, 4, 4.0, False, 5, 0.2),
)
SIZES = {size.name.lower(): size for size in _TABLE}
MODEL_OF_COEF = {size.compound_coef: model for model, size in SIZES.items() if size.compound_coef is not None}
DEFAULT_MODEL = "d0"
