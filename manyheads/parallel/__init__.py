"""Training on several ranks: their groups, the layers that are split between them, and the engine that takes a step.

Read `mesh.py` first, for how ranks are numbered, and then `group.py` and `grid.py`, for a rank's groups and their
exchanges. The model is built from `parameters.py` and from the split layers of `tensor.py`, `sequence.py`, `experts.py`
and `lora.py`. Training enters at `engine.Engine`, which runs ZeRO and the pipeline through `deepspeed/`.
"""
