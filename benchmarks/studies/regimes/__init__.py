"""The search for a regime in which GCCS wins. Its configs are in benchmarks/regimes."""
