"""What all kinds of record share about the names of their fields."""

MEDIA_FIELDS = ("images", "image", "videos", "audios")


def fold(name: str) -> str:
    return name.strip().casefold()
