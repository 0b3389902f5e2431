"""What a job asks for: its keys, its file, the protocols and the engine options."""
