"""What g is: who is heard, on which rows, with what noise, and the moments that result."""
