"""Runs the source of AWS's attention kernels on a CPU. Tests begin at source.py.

A kernel is a Python function that calls NKI's instructions. NKI itself is closed, so `old` and `new` implement the
instructions that these kernels use in NumPy, from AWS's API reference. They compute values only, and show nothing about
compiling, memory or speed. An instruction or an argument that they do not implement raises an error.
"""
