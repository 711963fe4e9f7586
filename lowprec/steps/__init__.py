"""The steps of each built-in recipe but `finetune` and `serve`, whose own are in `training` and `serving`.

Each is a class. Making one makes every check that needs no weights, and its methods do the work.
"""
