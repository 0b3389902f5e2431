"""Where the steps run: in this process, or on Ray."""
