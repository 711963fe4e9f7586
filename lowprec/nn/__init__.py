"""Layers with autograd over lowprec's kernels. `functional.linear` is the public one."""

from lowprec.nn import functional

__all__ = ["functional"]
