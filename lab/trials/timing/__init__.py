"""Taking times, and comparing them."""
