"""DeepSpeed's classes, extended through their private API. Check this package against its source when its version
changes. No other imports DeepSpeed, and `settings` does not."""
