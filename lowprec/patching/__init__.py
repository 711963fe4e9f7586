"""`accelerate`: the rules that put stock modules on our kernels, and the probes that admit them."""
