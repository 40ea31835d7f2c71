"""What a command keeps on disk: its work, its output folder and its records."""
