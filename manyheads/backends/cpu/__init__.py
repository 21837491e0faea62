"""The CPU's backends: with torch alone, and with kernels of our own where there is a compiler."""
