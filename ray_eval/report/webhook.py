"""Posts a text to a webhook."""

import html
import http.client
import json
import os
import time
import urllib.error
import urllib.request

_TRIES = 3
_TIMEOUT_SECONDS = 10
_MOST_CHARACTERS = 3500


def post(variable: str, text: str) -> str | None:
    """Posts in Slack's format to the URL in that environment variable.

    Returns what went wrong, if anything did. The URL is a secret, so no message repeats it.
    """
    url = os.environ.get(variable, "").strip()
    if not url.startswith(("http://", "https://")):
        return f"{variable} holds no http or https URL"
    # Escaped and unformatted, a model's name can neither link nor mention.
    escaped = html.escape(text[:_MOST_CHARACTERS], quote=False)
    body = json.dumps({"text": escaped, "mrkdwn": False, "unfurl_links": False}).encode()
    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                # A redirect is followed without the body.
                return None if reply.url == request.full_url else "it redirects elsewhere"
        except urllib.error.HTTPError as error:
            fault = f"it answered with status {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            fault = f"it did not answer ({type(cause).__name__})"
    return fault
