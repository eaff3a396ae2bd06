"""Users' text on its way to a terminal or a log."""


def printable(text: str) -> str:
    """It can neither begin a line of its own nor steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
