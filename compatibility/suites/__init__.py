"""Each module is one suite of cases, written as for a GPU, with PyTorch as the reference."""
