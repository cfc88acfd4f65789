"""The checks of `tso.audit`. Each yields the nodes that have its hazard, with a message."""
