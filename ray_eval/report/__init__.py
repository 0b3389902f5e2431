"""Shows results: in the terminal, as Markdown, to a webhook, as a page and to trackers."""
