"""One module per file format. Each reader function returns a `DatasetReader`."""
