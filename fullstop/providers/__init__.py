"""Providers: their presets, what each model accepts, and prices."""
