"""Compiled code. It takes arrays and integers, and knows no gate names.

The terms used throughout this package (docs/engine.md has a worked example):

item     One Pauli P(x, z) in a program, with an angle or a weight. x and z are bit masks.
rotation An item exp(-iθP/2) with x != 0: a real rotation between amplitudes i and i ^ x.
phase    An item exp(-iθP/2) with x = 0, which is diagonal. A scaling is scheduled as a phase.
lane     One element of a SIMD vector. The low `lane_bits` bits of an index select the lane.
block    A vector of real parts, then a vector of imaginary parts. The other bits of an index, its
         block bits, select the block.
tile     A coset of a subspace of block indices, small enough to stay in the cache.
row      The items that are applied in one sweep of a tile, with one load and store of each block.
slot     The rotations of a row that share an x mask. They are applied as one rotation. A slot is
         cross-block if that mask has block bits, and in-block if it has only lane bits.
pass     Consecutive rows whose x masks lie in the subspace of one tiling. A pass runs all its rows
         on one tile before the next, so it reads and writes memory once.
swizzle  The fixed linear map from an amplitude's index to its address, its position in memory.
offset   A position in an array, counted in real numbers.
"""
