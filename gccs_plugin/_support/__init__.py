"""What the method needs around it: preprocessing, checks, files and care with torch."""
