"""Groups of ranks, the sharding of each kind of block, and the exchange of features."""
