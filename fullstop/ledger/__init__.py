"""The ledger: usage rows, and the rollups, headroom and ranking made from them."""
