"""The C++ kernels: their sources, their build and their loader."""
