"""Choosing tiles and the division of labour for chains on a GPU, by the cost model."""
