"""SQL holds the truth. Each module here owns one kind of state change, written once for both databases."""
