"""Scoring detections and explaining the score."""
