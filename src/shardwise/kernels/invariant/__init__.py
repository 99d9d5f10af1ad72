"""The kernels of invariant numerics. On one kind of chip, the bits of a result depend only on its own terms."""
