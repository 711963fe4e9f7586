"""Which device a run uses, and which dtypes that device can compute in."""

from lowprec.precision.device import get_device
from lowprec.precision.dtype import dtype_name, dtype_support, get_dtype
from lowprec.precision.support import Support

__all__ = ["Support", "dtype_name", "dtype_support", "get_device", "get_dtype"]
