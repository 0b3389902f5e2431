"""A reader for each format, which turns a piece of a file into records."""
