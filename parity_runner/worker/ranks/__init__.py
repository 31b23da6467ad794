"""A model that is spread over ranks: running one rank, and making whole tensors of all their pieces."""
