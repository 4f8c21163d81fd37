"""The Numba source of the CPU kernels. It is imported only on a kernel cache miss.

A kernel takes a range of tasks, `first` to `last`, and then its other arguments. Tensors are
passed as pointers. The result is independent of which thread runs a task.
"""
