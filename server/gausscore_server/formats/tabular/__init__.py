"""The reader of users' tabular files: triples, labels, candidates, negatives, queries, tags.

A file is opened as a `Sheet`, whatever its format. Its first rows tell where the data starts and what each column
is. Then the wanted columns are read as `Cells`, which hold each distinct text once, and those become ids.
docs/files.md gives the rules.
"""

from gausscore_server.formats.tabular.graph import Graph, read_graph
from gausscore_server.formats.tabular.label_maps import read_labels
from gausscore_server.formats.tabular.lists import read_candidates, read_negatives, read_relation_candidates
from gausscore_server.formats.tabular.lookup import Lookup
from gausscore_server.formats.tabular.pairs import Pairs, read_pairs
from gausscore_server.formats.tabular.queries import read_queries
from gausscore_server.formats.tabular.reader import Keys, Layout, Reader
from gausscore_server.formats.tabular.tags import read_tags
from gausscore_server.formats.tabular.triples import read_triples

__all__ = [
    "Graph",
    "Keys",
    "Layout",
    "Lookup",
    "Pairs",
    "Reader",
    "read_candidates",
    "read_graph",
    "read_labels",
    "read_negatives",
    "read_pairs",
    "read_queries",
    "read_relation_candidates",
    "read_tags",
    "read_triples",
]
