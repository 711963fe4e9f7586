"""The built-in recipes, installed as `lowprec.recipes`."""
