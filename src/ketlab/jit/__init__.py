"""numba decorators, SIMD intrinsics and the kernel cache."""
