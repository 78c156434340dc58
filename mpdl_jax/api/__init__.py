"""The whole job as functions. The commands, the experiments and a user's own Python all call these.

They import JAX only when they need it, so that `mpdl --help` and `mpdl data` are quick.
"""
