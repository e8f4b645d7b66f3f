"""What the names of columns mean. Data frames and the command line's files are read by the same rules."""

import re
from collections.abc import Sequence

ROLES = ("head", "relation", "tail")
TRUE_MARKS = frozenset({"1", "+1", "1.0", "true", "t", "yes", "y", "pos", "positive"})
FALSE_MARKS = frozenset({"0", "-1", "0.0", "-1.0", "false", "f", "no", "n", "neg", "negative"})

_ROLE_NAMES = [
    re.compile(rf"\W*({names})([ _.-]?(id|index|label|name|entity|node|type))?s?\W*", re.IGNORECASE)
    for names in (
        "h|head|s|subj|subject|source|src|from|lhs|(e|entity|node)[ _]?1",
        "r|rel|relation|relationship|p|pred|predicate|property|edge",
        "t|tail|o|obj|object|target|dst|destination|to|rhs|(e|entity|node)[ _]?2",
    )
]
_TRUTH_NAME = re.compile(
    r"\W*(is[ _.-]?)?(label|y|class|truth|true|gold|valid|correct|positive|ground[ _.-]?truth)s?\W*", re.IGNORECASE
)
_LONGEST_NAME = 40


def match_roles(names: Sequence[str]) -> list[list[int]]:
    """For the head, the relation and the tail, the places of the names that could mean it."""
    return [
        [place for place, name in enumerate(names) if len(name) < _LONGEST_NAME and role.fullmatch(name)]
        for role in _ROLE_NAMES
    ]


def names_truth(name: str) -> bool:
    """Whether a column of this name usually says if each triple is true, with the marks above in lower case."""
    return len(name) < _LONGEST_NAME and bool(_TRUTH_NAME.fullmatch(name))
