"""Each op here checks its arguments, then runs a compiled kernel or its plain-torch reference."""

from lowprec.kernels.dispatch import kernel_set

__all__ = ["kernel_set"]
