"""The built-in configs and their sample data, installed as `lowprec.configs`."""
