"""Writes a learned graph in formats that other tools open."""

import re

import numpy as np
lazy import networkx as nx

from ...scenarios.files import open_atomic
from ...scenarios.tables.csv_writer import write_csv
from .answers import NetworkAnswer
from .result import Result

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_edges(result: Result) -> None:
    """Write `edges.csv`, and `graph.graphml`, which also has isolated nodes, into the result's directory."""
    answer = result.answer
    assert result.folder and isinstance(answer, NetworkAnswer)
    write_csv(result.folder / "edges.csv", ("a", "b", "strength"), answer.get_named_edges())
    graph = nx.Graph()
    names = np.array(list(map(_escape_control_characters, answer.nodes.tolist())))
    for node, name in enumerate(names.tolist()):
        position = [] if answer.positions is None else answer.positions[node].tolist()
        graph.add_node(
            name, label=name, columns=int(answer.sizes[node]), **dict(zip("xy", position, strict=False))
        )
    for a, b, strength in answer.get_named_edges(names):
        graph.add_edge(a, b, strength=strength, weight=strength)
    with open_atomic(result.folder / "graph.graphml") as stream:
        nx.write_graphml(graph, stream, named_key_ids=True)


def _escape_control_characters(name: str) -> str:
    """Return `name` with backslash escapes for the characters that XML cannot represent."""
    return _INVALID_XML_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], name)
