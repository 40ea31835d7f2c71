"""Pages, text tables, figures and progress."""
