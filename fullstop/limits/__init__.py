"""What can hold a call back: daily caps, budgets, rate limits and outages, and the lines that runs wait in."""
