"""`T.simd`: the instructions of an Ascend 950's vector unit, by what they do to each lane."""
