"""A GPU's fast routes prove themselves as a run starts.

A route is one way to do a piece of work, such as a kernel for attention. Each fast one is compared with the plain one
on the user's own hardware, and is turned off on every rank if it fails or differs. Of those that are right, the fastest
is kept, and checkpoints record the choice. Enter by `RouteChooser` in `chooser.py`, and read that file first. The other
files hold one kind of `Trial` each.
"""
