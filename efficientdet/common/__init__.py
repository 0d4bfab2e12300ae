"""Utilities that every other package may use: console output, files, devices, drawing and processes."""
