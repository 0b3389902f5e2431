"""From the names in a job to files that an engine can load."""
