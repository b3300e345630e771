"""A stand-in for the two attention kernels of AWS's NKI Library 2.29, in plain PyTorch.

They have the signatures, layouts, checks and results of AWS's source, to which tests/neuron/kernel_source
holds them. They differ in three ways. They are plain functions that take no grid, they refuse what the trainer does not
use, and they do not round float32 inputs to bfloat16. Imports are relative, so that a test can load this beside AWS's.
"""
