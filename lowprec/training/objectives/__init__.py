"""What a run minimises. Each objective is a file here and a row in `table.py`."""
