"""What only a simulation can know, because it needs everyone's rows. None of it is within ε."""
