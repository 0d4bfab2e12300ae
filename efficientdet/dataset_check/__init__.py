"""Inspecting a dataset before training on it. Only the pictures of the report need torch."""
