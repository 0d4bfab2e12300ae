"""COCO metrics, error analysis and the HTML report of `efficientdet eval`."""
