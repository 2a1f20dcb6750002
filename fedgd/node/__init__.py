"""A node's side of a round: a block of clients, from their rows to their sum."""
