"""The dialect of Triton-Ascend, on top of the installed Triton. Importing this does not import Triton."""
