"""Changes to torch that run inside the user's own Python process."""
