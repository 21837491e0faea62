"""The CPU's backends: with torch alone, and with kernels of our own where there is a compiler.

Enter at `fused.fastest_cpu_backend`. Read `eager.py` first, which needs only torch. `fused.py` extends it with the C++
kernels of this folder, which `library.py` builds and calls, and `decoding.py` extends that for a stored model.
"""
