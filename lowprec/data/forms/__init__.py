"""The forms in which a dataset is read. Each is a file here and a row in `table.py`."""
