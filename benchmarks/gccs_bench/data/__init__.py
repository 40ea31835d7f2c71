"""Data sets: built-in ones, arrays, image files and a user's own torch data sets."""
