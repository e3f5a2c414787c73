"""Ops on whole tiles in UB. Each becomes a vector function over the valid part, as in the vendor's library."""
