"""PyPTO Pro. A kernel is traced into Ascend instruction IR, with the addresses and the flags that its author chose."""
