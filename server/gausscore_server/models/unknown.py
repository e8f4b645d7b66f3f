"""How an unknown label is reported. Commands share this with the server, so it imports no kernel."""

from gausscore.errors import quote


def unknown_label(label: str, noun: str, near: list[str]) -> str:
    """The end of a sentence that starts "the tail is", with the labels that may have been meant."""
    guess = f"; did you mean {' or '.join(map(quote, near))}?" if near else ""
    return f"{quote(label)}, which is no {noun} of the model{guess}"
