"""Collectives that send 16 or 8 bits for each value, and sum in fp32."""

from lowprec.distributed.collectives import all_gather, all_reduce, all_to_all, all_to_all_single, reduce_scatter
from lowprec.distributed.ddp import compress_gradients

__all__ = ["all_gather", "all_reduce", "all_to_all", "all_to_all_single", "compress_gradients", "reduce_scatter"]
