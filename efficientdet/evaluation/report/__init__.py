"""The advice and the HTML report of `eval`."""
