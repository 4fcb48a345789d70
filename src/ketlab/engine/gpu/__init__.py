"""Run the dense engine's schedules on an NVIDIA GPU, with kernels that numba-cuda compiles.

The terms are those of `dense/kernels/`, with these meanings on a GPU:

tile    The amplitudes that one thread block holds in shared memory during a pass.
row     The items that a thread applies to REGISTER_COUNT amplitudes while they are in registers.
step    One rotation, one overlap, or one table of phases and scalings, within a row.
cursor  An amplitude's index in the state, with its position in shared memory in the high bits.

A state is an array of reals in index order, with each real part followed by its imaginary part.
"""
