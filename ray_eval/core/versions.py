"""The versions of this package and of the libraries beside it."""

VERSION = "0.1.0"

Versions = dict[str, str]


def installed_version(*distributions: str) -> str | None:
    """Returns the version of the first of them that is installed."""
    from importlib import metadata  # only now, since `--help` imports this module

    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
