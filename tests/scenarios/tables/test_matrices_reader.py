import io
import zipfile

import numpy as np
import pytest

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.readers.matrices import read_matrices

PHI, Y = np.arange(6).reshape(3, 2), np.arange(3.0)


def save_arrays(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


def test_real_arrays_are_converted_to_float64(tmp_path):
    (phi, y), (empty_phi, _) = read_matrices(
        [
            save_arrays(tmp_path / "a.npz", Phi=np.asfortranarray(PHI), y=Y[:, None].astype(">f4")),
            save_arrays(tmp_path / "b.npz", Phi=np.empty((0, 2)), y=np.empty(0)),
        ]
    )
    np.testing.assert_array_equal(phi, PHI.astype(float), strict=True)
    np.testing.assert_array_equal(y, Y, strict=True)
    assert empty_phi.shape == (0, 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"phi": PHI, "y": Y}, "no array 'Phi'.*phi, y"),
        ({"Phi": np.where(PHI == 3, np.nan, PHI), "y": Y}, r"Phi\[1, 1\] is NaN"),
        ({"Phi": PHI, "y": [0, -np.inf, 0]}, r"y\[1\] is -inf"),
        ({"Phi": PHI * 1j, "y": Y}, "complex"),
        ({"Phi": PHI.astype(object), "y": Y}, "objects"),
        ({"Phi": PHI, "y": Y.astype(str)}, "text"),
        ({"Phi": Y, "y": Y}, r"Phi has shape \(3,\)"),
        ({"Phi": PHI, "y": Y[:2]}, "Phi has 3 rows"),
        ({"Phi": np.eye(3), "y": Y}, r"3 columns, but in .*a\.npz it has 2"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, message):
    with pytest.raises(BadInput, match=rf"b\.npz.*{message}"):
        read_matrices(
            [save_arrays(tmp_path / "a.npz", Phi=PHI, y=Y), save_arrays(tmp_path / "b.npz", **arrays)]
        )


def test_oversized_arrays_are_rejected_before_loading(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, shape in {"Phi": (10**9, 100), "y": (10**9,)}.items():
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(BadInput, match="the limit is"):
        read_matrices([tmp_path / "a.npz"])
