"""Users' files as records: text, JSON, tables and workbooks."""
