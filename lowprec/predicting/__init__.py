"""Answer each row of a table, for `tune run predict` and `model.predict`."""
