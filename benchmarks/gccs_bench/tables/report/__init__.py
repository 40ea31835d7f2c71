"""Everything that is drawn from results.json."""
