"""A stand-in that the supervisor finds, and nothing imports."""
