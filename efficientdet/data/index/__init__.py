"""From the files of a dataset to a `DatasetIndex`. Start at `load_dataset`, in build.py."""
