"""The `check` command: inspecting a dataset before training. Only the images in the HTML report need torch."""
