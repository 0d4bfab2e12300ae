"""The `check` command: inspecting a dataset. Only the HTML report and the search for label errors need torch."""
