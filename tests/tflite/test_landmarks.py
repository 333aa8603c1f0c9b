"""MediaPipe's attention crops. LiteRT has no kernels for them, so the answers are literals."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from numpy.testing import assert_allclose

import fusewright as fw

SIZE = {"output_height": 2, "output_width": 4}
# The first two point down the image. Along them the box spans 4, and across them 2.
LANDMARKS = [[[3.0, 1, 9], [3, 5, 9], [1, 2, 9], [50, 50, 9]]]


def crop_matrix(graph, **changes):
    options = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2]}
    options |= {"scale_x": 2.0, "scale_y": 1.0, "target_rotation_radians": 0.0, **SIZE, **changes}
    encoded = flexbuffers.Dumps(options)
    return graph.check("Landmarks2TransformMatrix", graph.given(LANDMARKS), custom=encoded)


def outputs(graph, device):
    return fw.load(graph.file.bytes(), device).run([feed() for feed in graph.feeds])


@pytest.mark.long_tail
def test_a_turned_crop_and_its_way_back(device, graph):
    matrix = crop_matrix(graph)
    ramp = (10 * np.arange(5)[:, None] + np.arange(4) + 1).astype("float32")
    image = graph.given(ramp.reshape(1, 5, 4, 1))
    graph.check("TransformTensorBilinear", image, matrix, custom=flexbuffers.Dumps(SIZE))
    graph.check("TransformLandmarks", graph.given([[[2.0, 1, 7], [0, 0, 8]]]), matrix)
    graph.check("TransformLandmarks", graph.given([[[4.0, 2]]]), matrix)
    found, crop, deep, flat = outputs(graph, device)
    assert_allclose(found, [[[0, -1, 0, 3], [2, 0, 0, -1], *np.eye(4)[2:]]], atol=1e-5)
    # The crop's columns fall on rows -0.5, 1.5, 3.5 and 5.5, and its rows on columns 2 and 1.
    assert_allclose(crop[0, ..., 0], [[0, 18, 38, 0], [0, 17, 37, 0]], atol=1e-4)
    assert_allclose(deep, [[[2, 3, 7], [3, -1, 8]]], atol=1e-5)
    assert_allclose(flat, [[[1, 7]]], atol=1e-5)


@pytest.mark.parametrize(
    "changes", [{"subset_idxs": [0, 4]}, {"left_rotation_idx": -1}, {"output_width": 0}]
)
def test_bad_options_are_refused(graph, changes):
    crop_matrix(graph, **changes)
    with pytest.raises(fw.ModelError):
        outputs(graph, "numpy")
