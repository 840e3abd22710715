"""Benchmark maps in three dimensions, and maps on logarithms, against centralized kriging.

    python benchmarks/map_options.py [--data DIR] [--quick] [--only PART] [--beside COMMAND]

DIR contains the public data sets that docs/benchmarks.md lists. Without it, the skewed surveys are left out.
COMMAND is another version's `swarmsbl`, to run on the same three-dimensional surveys.

Kriging on logarithms gets the swarm's shift and back-transformation. Geul and NO₂ are small, so they are
scored over three folds. The rough volume's 3,000 readings are averaged in about 1,800 cells, which costs
accuracy against kriging.
"""

from measure import SWARMSBL_PROGRAM, print_header, print_row, run_benchmarks  # isort: skip

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from kriging import predict_with_kriging
from survey_sets import Survey, flatten_grid, load_split_survey

import swarmsbl
from swarmsbl.scenarios.tables.projection import Projection

VOLUME_KINDS = ("Smooth", "Rough", "Plumes", "Layered", "Casts")
TEST_POINT_COUNT = 1000
Z_SCORE_95 = 1.959964


def score_prediction(mean, std, values):
    """Return the RMSE of `mean`, and the fraction of `values` within the 95% interval."""
    return np.sqrt(np.mean((mean - values) ** 2)), np.mean(np.abs(mean - values) <= Z_SCORE_95 * std)


def build_volume_survey(kind, count, rng):
    """Return training and test tables of x, y, z and a value in the unit cube, with a noise std of 0.1."""
    points = rng.random((count + TEST_POINT_COUNT, 3))
    if kind == "Casts":  # vertical profiles of 15 readings, tested between them
        points[:count, :2] = np.repeat(rng.random((count // 15, 2)), 15, axis=0)

    def sum_cosines(frequencies):
        return np.cos(points @ frequencies + rng.uniform(0, 2 * np.pi, frequencies.shape[1])).sum(axis=1)

    if kind == "Smooth":
        field = sum_cosines(rng.normal(0, 4, (3, 12)))
    elif kind == "Rough":  # exponential kernel
        field = sum_cosines(rng.normal(0, 2, (3, 500)) / np.abs(rng.standard_normal(500)))
    elif kind == "Plumes":
        distances = np.linalg.norm(points[:, None] - rng.random((5, 3)), axis=2) / rng.uniform(0.08, 0.2, 5)
        field = np.exp(-(distances**2) / 2).sum(axis=1)
    else:  # a thermocline whose depth varies
        depth = 0.5 + 0.04 * sum_cosines(rng.normal(0, 3, (3, 8)) * [[1], [1], [0]])
        field = np.tanh((points[:, 2] - depth) / 0.1) + 0.1 * sum_cosines(rng.normal(0, 4, (3, 8)))
    table = np.column_stack([points, field / field.std() + 0.1 * rng.standard_normal(len(points))])
    return table[:count], table[count:]


def measure_map_command(program, train, test, *options):
    """Run `program map` on `train`, and return its RMSE and coverage on `test`, CPU seconds and peak MB.

    The CPU time is that of all its processes, and the memory that of the largest.
    """
    axes = "xyz"[: train.shape[1] - 1]
    with tempfile.TemporaryDirectory() as directory:
        for name, table in (("train", train), ("test", test)):
            pd.DataFrame(table, columns=[*axes, "value"]).to_csv(Path(directory, f"{name}.csv"), index=False)
        command = [program, "map", "train.csv", "--test=test.csv", "--no-report", "--json", *options]
        command += ["--z=z"] * ("z" in axes)
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
            estimate = json.load(process.stdout)["estimate"]
            usage = os.wait4(process.pid, 0)[2]
    return estimate["rmse"], estimate["coverage"], usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def benchmark_volumes(options):
    """Print the accuracy and cost of maps in three dimensions in memory, and their CPU with processes."""
    programs = [SWARMSBL_PROGRAM, *filter(None, [options.beside])]
    columns = ["RMSE", "Coverage", "CPU, s", "Peak MB", "CPU of 10 processes, s"]
    other_columns = [f"Other's {name}" for name in columns] if options.beside else []
    print_header("Three dimensions", "Field", "Readings", "Kriging's RMSE", *columns, *other_columns)
    for count in (300,) if options.quick else (300, 3000):
        for index, kind in enumerate(VOLUME_KINDS):
            train, test = build_volume_survey(kind, count, np.random.default_rng([index, count]))
            prediction = predict_with_kriging(train[:, :3], train[:, 3], test[:, :3], is_anisotropic=True)
            cells = [kind, f"{count:,}", f"{score_prediction(*prediction, test[:, 3])[0]:.3f}"]
            for program in programs:
                rmse, coverage, cpu_s, peak_mb = measure_map_command(program, train, test, "--in-memory")
                cells += [f"{rmse:.3f}", f"{coverage:.1%}", f"{cpu_s:.1f}", f"{peak_mb:.0f}"]
                is_process_run = kind == "Rough" and not options.quick  # the costliest kind for each agent
                cells.append(f"{measure_map_command(program, train, test)[2]:.1f}" if is_process_run else "–")
            print_row(*cells)


def generate_skewed_surveys(data_directory):
    """Yield the public surveys whose values are skewed."""
    yield load_split_survey("Anchovy", data_directory / "more_surveys/anchovy_{}.csv", "value")
    yield load_split_survey("Jura cadmium", data_directory / "more_surveys/jura_Cd_{}.csv", "v")
    sample = pd.read_csv(data_directory / "walker_lake/sample.csv")[["X", "Y", "V"]].to_numpy(float)
    exhaustive = flatten_grid(np.loadtxt(data_directory / "walker_lake/exhaustive_V.csv", delimiter=","))
    yield Survey("Walker Lake", [sample], exhaustive[::7])
    yield load_split_survey("SIC2004 joker", data_directory / "sic2004/{}.csv", "joker")
    yield load_split_survey("Rongelap", data_directory / "more_surveys/rongelap_{}.csv", "value")
    geul = pd.read_csv(data_directory / "as_saved/geul.dat", sep=r"\s+", comment="\x1a").dropna()
    no2 = pd.read_csv(data_directory / "as_saved/no2.csv")
    lon_lat = no2[["station_longitude_deg", "station_latitude_deg"]].to_numpy()
    no2_table = np.column_stack([Projection.from_lon_lat(lon_lat).to_plane(lon_lat), no2.NO2])
    for name, table in (("Geul lead", geul.to_numpy(float)), ("Germany NO₂", no2_table)):
        # So few readings need every one tested: three folds of every third row.
        for fold in range(3):
            yield Survey(name, [np.delete(table, np.s_[fold::3], axis=0)], table[fold::3])


def benchmark_logarithms(options):
    """Print the accuracy of `--transform log`, beside kriging with the same transform and no transform."""
    if not options.data:
        return
    columns = ("RMSE", "Kriging's", "Ratio", "Coverage", "Kriging's", "RMSE without the transform")
    print_header("Logarithms", "Survey", *columns)
    folds_by_name = {}
    for survey in generate_skewed_surveys(options.data):
        train, points = survey.train, survey.test[:, :2]
        result = swarmsbl.map_survey(train, transform="log", in_memory=True)
        transform = result.get_field_map().transform
        kriging = predict_with_kriging(train[:, :2], transform.to_log(train[:, 2]), points)
        untransformed = swarmsbl.map_survey(train, in_memory=True).predict(points)
        rows = [survey.test[:, 2], *result.predict(points), *transform.invert_prediction(*kriging)]
        folds_by_name.setdefault(survey.name, []).append(np.array([*rows, *untransformed]))
    for name, folds in folds_by_name.items():
        values, *predictions = np.hstack(folds)
        (rmse, coverage), (kriging_rmse, kriging_coverage), (untransformed_rmse, _) = (
            score_prediction(mean, std, values) for mean, std in np.reshape(predictions, (3, 2, -1))
        )
        print_row(
            name,
            f"{rmse:.4g}",
            f"{kriging_rmse:.4g}",
            f"{rmse / kriging_rmse:.3f}",
            f"{coverage:.1%}",
            f"{kriging_coverage:.1%}",
            f"{untransformed_rmse:.4g}",
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, {"volumes": benchmark_volumes, "logarithms": benchmark_logarithms})
