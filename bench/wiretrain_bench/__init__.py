"""Benchmarks on the lab. `make bench` runs them."""
