"""Talks to the Go benchmark: JSON lines in and out."""

import json
import os

_replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever a compiler prints must not reach the replies


def reply(value: object) -> None:
    print(json.dumps(value), file=_replies, flush=True)
