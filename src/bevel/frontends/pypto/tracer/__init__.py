"""Runs a kernel's source. What is known now is done now, and what is known only at run time becomes IR."""
