"""The `eval` and `compare` commands: COCO metrics, confidence intervals, error analysis and the HTML report."""
