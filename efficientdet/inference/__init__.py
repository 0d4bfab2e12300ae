"""Running a trained model on images and videos: `efficientdet.load`, `efficientdet predict` and tiling."""
