"""What `make bench` runs. pytest collects none of it."""
