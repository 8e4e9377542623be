"""Has no Python interface."""
