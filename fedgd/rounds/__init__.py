"""The server's side of a round, and the messages and Grid that reach the nodes."""
