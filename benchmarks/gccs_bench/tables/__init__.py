"""Making a table of defenses. `pipeline.py` tunes, trains, attacks and reports."""
