"""Neural networks: the built-in ones and any torch module, with fast rules by layer."""
