"""Breakpoints in kernels.

A front end gives a kernel that has one a second IR, with a `mark` before each statement. Before each launch the
interpreter makes a dry run of that, on private memory, and Python frames mirror one program for the debugger.
Then the kernel is launched as if it had no breakpoint.
"""
