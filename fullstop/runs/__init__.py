"""What users ask for of runs and batches, and the writes that move a run along. Nothing here knows HTTP."""
