"""The accelerator for CPUs: it records an agent's own code once, and replays it without autograd.

A small network spends most of its time in Python, in autograd and in allocating. A replay is a list
of calls that are bound to buffers which were made once. Begin with `accelerator`.
"""
