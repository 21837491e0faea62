"""All that differs by device: kernels, precision, exchanges between ranks, graphs and clocks.

Enter at `choice.choose_backend`, which picks the backend for this machine. Read `generic.py` first: its `Backend` is
the interface, and does everything in plain torch. `cuda.py` and `cpu/` override what they can do faster, and `fake.py`
stands in for a GPU where there is none.
"""
