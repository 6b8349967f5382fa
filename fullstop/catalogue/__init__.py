"""A user's own file of rows, read into a rule's inputs and given back with the results.

The command line and the dashboard share this package, so it imports nothing from the server.
Start at `rows.py` for the way in, and at `results.py` for the way out.
"""
