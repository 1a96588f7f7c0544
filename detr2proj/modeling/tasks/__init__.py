"""Tasks convert between records and the tensors of the network."""
