"""The public and synthetic surveys that `surveys.py` and `payloads.py` map."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import cbook

from swarmsbl.scenarios.tables.projection import Projection

ADDITIONAL_SURVEY_STEMS = {
    "Jura cadmium": "jura_Cd",
    "Oise top": "oise_ztop",
    "Wisconsin": "wisconsin_rmf",
    "Cork signal": "cork_rsrp",
    "Saildrone": "saildrone_sst",
}


class Survey(NamedTuple):
    """A survey's training tables, one per file, and its test table, with columns planar x, y and value."""

    name: str
    files: list[np.ndarray]
    test: np.ndarray
    peer_stride: int = 1  # the stride of the training rows that kriging receives

    @property
    def train(self):
        return np.vstack(self.files)


def load_magnetic_run(data_directory, run_id):
    """Return x, y and the field magnitude of run `run_id` of the Aalto magnetic data."""
    table = pd.read_csv(data_directory / f"magnetic_aalto/invensense_{run_id}.csv")
    return np.column_stack([table.x, table.y, np.linalg.norm(table[["bx", "by", "bz"]], axis=1)])


def flatten_grid(grid):
    """Return the 1-based column, the 1-based row and the value of each cell of `grid`."""
    rows, columns = np.indices(grid.shape) + 1
    return np.column_stack([columns.ravel(), rows.ravel(), grid.ravel()]).astype(float)


def build_terrain_survey(count, offset=0):
    """Return a survey of `count` shuffled terrain cells from `offset`, with the next 5,000 as test set."""
    table = flatten_grid(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"])
    table = table[np.random.default_rng(0).permutation(len(table))][offset:]
    return Survey(f"Terrain, {count:,}", [table[:count]], table[count : count + 5000])


def load_split_survey(name, pattern, value_column):
    """Load a survey from `pattern` formatted with "train" and "test". Degrees are projected as in `map`."""
    tables = [pd.read_csv(str(pattern).format(part)) for part in ("train", "test")]
    axes = ["lon", "lat"] if "lon" in tables[0] else ["x", "y"]
    projection = Projection.from_lon_lat(tables[0][axes].to_numpy()) if "lon" in axes else Projection()
    train, test = (
        np.column_stack([projection.to_plane(table[axes]), table[value_column]]) for table in tables
    )
    return Survey(name, [train], test)


def generate_tuning_surveys(data_directory, quick):
    """Yield the surveys on which the model was tuned. Without `data_directory`, that is only the terrain."""
    if data_directory:
        yield load_split_survey("SIC2004 dayx", data_directory / "sic2004/{}.csv", "dayx")
        yield load_split_survey("SIC2004 joker", data_directory / "sic2004/{}.csv", "joker")
        yield load_split_survey("SIC97", data_directory / "sic97/{}.csv", "rainfall")
    if data_directory and not quick:
        sample = pd.read_csv(data_directory / "walker_lake/sample.csv")[["X", "Y", "V"]].to_numpy(float)
        exhaustive = flatten_grid(np.loadtxt(data_directory / "walker_lake/exhaustive_V.csv", delimiter=","))
        yield Survey("Walker Lake", [sample], exhaustive[::7])
        oise = pd.read_csv(data_directory / "as_saved/Oise_Thickness.csv", sep=";", decimal=",")
        oise = oise[["X", "Y", "Thickness"]].dropna().to_numpy(float)
        yield Survey("Oise thickness", [np.delete(oise, np.s_[4::5], axis=0)], oise[4::5])
        yield Survey(
            "Magnetic",
            [load_magnetic_run(data_directory, run) for run in (1, 2, 4)],
            load_magnetic_run(data_directory, 3),
            17,
        )
        for name, stem in ADDITIONAL_SURVEY_STEMS.items():
            yield load_split_survey(name, data_directory / f"more_surveys/{stem}_{{}}.csv", "v")
    yield build_terrain_survey(200 if quick else 1000)


def generate_real_surveys(data_directory, quick):
    """Yield the surveys of `generate_tuning_surveys`, and three whose values are mostly zero or few."""
    yield from generate_tuning_surveys(data_directory, quick)
    for stem in ("anchovy", "rongelap", "glacier") if data_directory and not quick else ():
        yield load_split_survey(stem.title(), data_directory / f"more_surveys/{stem}_{{}}.csv", "value")


def generate_unseen_surveys(data_directory, quick):
    """Yield surveys of readings and quantities that were not used to tune the model's constants."""
    rng = np.random.default_rng(1)

    def split_randomly(name, table, count):
        table = rng.permutation(table)
        return Survey(name, [table[:count]], table[count : count + 2000])

    yield from (build_terrain_survey(count, offset=60_000) for count in (40, 150))
    if data_directory and not quick:
        for component in ("bx", "bz"):
            table = pd.read_csv(data_directory / "magnetic_aalto/invensense_3.csv")
            yield split_randomly(f"Magnetic {component}", table[["x", "y", component]].to_numpy(), 300)
        scotland = pd.read_csv(data_directory / "as_saved/Scotland_Temperatures.csv", na_values="MISS")
        for column in scotland.columns[2:4]:
            table = scotland[[*scotland.columns[:2], column]].dropna().to_numpy(float)
            yield split_randomly(f"Scotland {column}", table, 2 * len(table) // 3)
        geul = (
            pd.read_csv(data_directory / "as_saved/geul.dat", sep=r"\s+", comment="\x1a")
            .dropna()
            .to_numpy(float)
        )
        yield split_randomly("Geul lead", geul, 70)


def generate_synthetic_surveys(data_directory, quick):
    """Yield a synthetic survey of each kind, in two sizes, or in one small size if `quick` is true."""
    for count in (300,) if quick else (500, 2000):
        for index, kind in enumerate(("Smooth", "Rough", "Peaks", "Clustered", "Tracks")):
            yield build_synthetic_survey(kind, count, np.random.default_rng([index, count]))


def build_synthetic_survey(kind, count, rng):
    """Return a synthetic survey of `kind` with `count` training readings and a relative noise std of 0.1."""
    points = rng.random((count + 2000, 2))
    if kind == "Clustered":
        points = rng.choice(rng.random((12, 2)), len(points)) + rng.normal(0, 0.04, points.shape)
    elif kind == "Tracks":  # a zigzag path, tested on the whole square
        progress = np.linspace(0, 1, count)
        points[:count] = np.column_stack([np.abs(14 * progress % 2 - 1), progress])

    def sum_cosines(frequencies):
        return np.cos(points @ frequencies + rng.uniform(0, 2 * np.pi, frequencies.shape[1])).sum(axis=1)

    smooth = sum_cosines(rng.normal(0, 8, (2, 12)))
    rough = sum_cosines(rng.normal(0, 3, (2, 500)) / np.abs(rng.standard_normal(500)))  # exponential kernel
    scaled_distances = np.linalg.norm(points[:, None] - rng.random((6, 2)), axis=2) / rng.uniform(
        0.02, 0.08, 6
    )
    fields = {"Smooth": smooth, "Rough": rough, "Peaks": np.exp(-(scaled_distances**2) / 2).sum(axis=1)}
    field = fields.get(kind, smooth / smooth.std() + 0.3 * rough / rough.std())
    table = np.column_stack([points, field / field.std() + 0.1 * rng.standard_normal(len(points))])
    return Survey(f"{kind}, {count:,}", [table[:count]], table[count:])
