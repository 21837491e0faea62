"""All that differs by device. `generic.Backend` is the interface, and `choice` picks the one for this machine."""
