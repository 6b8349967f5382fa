"""Rules: what users write, and the plan that it compiles to."""
