"""DeepSpeed's classes, extended through their private API. Check them against its source when its version changes.

`parallel/engine.py` enters at `engines.start_engine` and `state.OptimizerState`. Read `engines.py` first, then
`zero.py` for ZeRO 1 and 2, and `zero3.py`. No other package imports DeepSpeed, and `settings.py` does not either.
"""
