"""Message passing in 16 bits, summed in fp32. The operations follow `dgl.ops`."""

from lowprec.graph.messages import edge_softmax, gsddmm, gspmm, segment_reduce
from lowprec.graph.products import gather_mm, segment_mm
from lowprec.graph.structure import Graph

__all__ = ["Graph", "edge_softmax", "gather_mm", "gsddmm", "gspmm", "segment_mm", "segment_reduce"]
