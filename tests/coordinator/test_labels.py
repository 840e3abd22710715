"""Tests of the node labels in a graph's report."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure

import swarmsbl
from swarmsbl.coordinator.report.labels import label_nodes
from swarmsbl.coordinator.report.run import write_report


@pytest.mark.parametrize("seed", range(2))
def test_labels_overlap_no_node_or_other_label(seed):
    positions = np.random.default_rng(seed).standard_normal((40, 2)) ** 3  # crowded in the middle
    figure = Figure(figsize=(11, 7), dpi=170, layout="constrained")
    axes = figure.subplots()
    axes.scatter(*positions.T)
    label_nodes(axes, positions, {node: f"station {node}" for node in range(40)})
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) > 35
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert not any(box.padded(4).count_contains(axes.transData.transform(positions)) for box in boxes)


@pytest.mark.full_figures
def test_graph_report_names_nodes_and_strongest_edge(tmp_path):
    rows = np.random.default_rng(0).standard_normal((400, 3)) @ [[1, 0, 2], [0, 1, 0], [0, 0, 1]]
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header="n11,n12,n13", comments="")
    (tmp_path / "at.csv").write_text("id,name,x,y\nn11,Brest,0,0\nn12,<b>Vannes,1,0\nn13,Dinard,0,1\n")
    samples = {"files": tmp_path / "rows.csv", "positions": tmp_path / "at.csv"}
    swarmsbl.run({"samples": samples, "swarm": {"agents": 1}}, out=tmp_path / "out", in_memory=True)
    text = write_report(swarmsbl.open_result(tmp_path / "out")).read_text(encoding="utf-8")
    assert "the strongest edge: Brest – Dinard" in text
    assert "<b>" not in text
    assert text.index("<td>Brest (n11)</td><td>Dinard (n13)</td>") < text.index("<details>")
