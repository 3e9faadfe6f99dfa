"""Finding a marker, such as a stop string, in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Lets text through up to the first marker, holding back whatever could yet turn out to be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.found: str | None = None
        self.held = ""
        """Until a marker is found, what is held back. Then, what came after it."""
        self._markers = markers

    def feed(self, text: str) -> str:
        text = self.held + text
        # The first to be complete wins, so that the result is the same however the text was cut.
        matches = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if matches:
            end, cut, self.found = min(matches)
        else:
            end = cut = min((_unfinished_at(text, marker) for marker in self._markers), default=len(text))
        self.held = text[end:]
        return text[:cut]


def _unfinished_at(text: str, marker: str) -> int:
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
