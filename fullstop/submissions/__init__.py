"""The rows of submissions: gathering runs into one, tending it, and showing it."""
