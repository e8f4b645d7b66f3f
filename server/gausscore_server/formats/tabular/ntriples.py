"""RDF's N-Triples: a subject, a predicate and an object on each line, and a full stop."""

import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.sheet import TOP_ROWS, Cells, as_mask
from gausscore_server.formats.tabular.source import Block

_IRI = r"<[^>]+>"
_NODE = rf"{_IRI}|_:[^\s<]*[^\s<.]"
_LITERAL = rf'"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^{_IRI})?'
_STATEMENT = rf"^\s*(?P<head>{_NODE})\s*(?P<relation>{_IRI})\s*(?:(?P<tail>{_NODE})|{_LITERAL})\s*\.\s*(?:#.*)?$"
_NOTHING = r"^\s*(#|$)"
_ESCAPE = re.compile(r"\\u([0-9A-Fa-f]{4})|\\U([0-9A-Fa-f]{8})")


def starts_as_ntriples(lines: list[str]) -> bool:
    first = next((line for line in lines if not re.match(_NOTHING, line)), "")
    return bool(pc.match_substring_regex(pa.scalar(first), _STATEMENT).as_py())


def read_ntriples(path: Path, blocks: list[Block], lookup: Lookup | None, notes: list[str]) -> Cells:
    """The statements that link two entities. Those that give an entity a literal value are left out and counted."""
    pieces, numbers, literals = [], [], []
    while blocks:
        block = blocks.pop(0)
        parts = pc.extract_regex(block.lines, _STATEMENT)
        is_statement = as_mask(parts.is_valid())
        if (is_wrong := ~is_statement & ~as_mask(pc.match_substring_regex(block.lines, _NOTHING))).any():
            at = int(is_wrong.argmax())
            raise InvalidArgument(
                f"{path}, line {block.first + at}: {quote(block.lines[at].as_py())} is not a statement of N-Triples,"
                " such as <subject> <predicate> <object> ."
            )
        is_link = is_statement & (pc.binary_length(parts.field("tail")).fill_null(0).to_numpy() > 0)
        rows = np.flatnonzero(is_link)
        nodes = pa.concat_arrays([parts.field(name) for name in ("head", "relation", "tail")])
        pieces.append(nodes.take((rows[:, None] + len(parts) * np.arange(3)).ravel()))
        numbers.append(block.first + rows)
        literals.append(block.first + np.flatnonzero(is_statement & ~is_link))
    if count := sum(map(len, literals)):
        first = np.concatenate(literals)[0]
        notes.append(f"{path}: left out {counted(count, 'statement')} with a literal value, the first on line {first}")
    cells = Cells.encode(path, pieces, 3, numbers)
    return cells.rewrite(_as_labels(cells.texts, lookup))


def _as_labels(nodes: pa.Array, lookup: Lookup | None) -> pa.Array:
    """IRIs without their brackets and escapes, unless the model's labels have those."""
    bare = pc.if_else(pc.starts_with(nodes, "<"), pc.utf8_slice_codeunits(nodes, 1, -1), nodes)
    if (escaped := as_mask(pc.match_substring(bare, "\\"))).any():
        plain = [_ESCAPE.sub(_unescape, text) for text in bare.filter(escaped).to_pylist()]
        bare = pc.replace_with_mask(bare, escaped, pa.array(plain, pa.string()))
    if lookup is None:
        return bare
    samples = [form[:TOP_ROWS].to_pylist() for form in (nodes, bare)]
    lookup.prefetch(samples[0] + samples[1])
    return nodes if sum(map(lookup.knows, samples[0])) > sum(map(lookup.knows, samples[1])) else bare


def _unescape(match: re.Match[str]) -> str:
    code = int(match[1] or match[2], 16)
    return match[0] if code > sys.maxunicode or 0xD800 <= code < 0xE000 else chr(code)
