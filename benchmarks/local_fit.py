"""Benchmark the local fit on synthetic surveys: rotated fields, unequal noise, peaks and rare detections.

python benchmarks/local_fit.py [--quick] [--only PART] [--beside COMMAND]

Errors are against the true field. Single seeds differ widely, since on so smooth a field a small change of
the selected widths moves the error by a quarter.
"""

from measure import SWARMSBL_PROGRAM, print_header, print_row, run_benchmarks  # isort: skip

from itertools import product

import numpy as np
import pandas as pd
from kriging import predict_with_kriging
from map_options import measure_map_command

import swarmsbl


def get_generators(options, count=20):
    """Return one random generator per seed."""
    return [np.random.default_rng([seed, 28]) for seed in range(2 if options.quick else count)]


def draw_field(rng, frequency_stds=(4, 4)):
    """Return a smooth field of unit variance on the unit square, with `frequency_stds` along its axes."""
    frequencies, phases = rng.normal(0, frequency_stds, (12, 2)).T, rng.uniform(0, 2 * np.pi, 12)
    return lambda points: np.cos(points @ frequencies + phases).sum(axis=1) / 6**0.5


def predict_with_swarm(points, values, test_points, std=None):
    """Return the mean at `test_points` of the default map, from two agents in memory."""
    table = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "v": values, "s": std}).dropna(axis=1)
    survey = {"files": [table], "value": ["v"]} | ({} if std is None else {"std": "s"})
    return swarmsbl.run({"survey": survey, "swarm": {"agents": 2}}, in_memory=True).predict(test_points)[0]


def compute_rms(errors):
    """Return the root mean square of `errors`."""
    return float(np.sqrt(np.mean(np.square(errors))))


def format_spread(values, select_worst=max):
    """Return the median and the worst of `values`, as two cells."""
    return f"{np.median(values):.2f}", f"{select_worst(values):.2f}"


def benchmark_rotation(options):
    """Print the RMSE on a turned survey, over that on the same survey aligned with the axes."""
    print_header(
        "A turned field", "Ratio of ranges", "Over aligned, median", "Worst", "Over kriging", "Worst"
    )
    for ratio in 2, 4, 8:
        rows = []
        for rng in get_generators(options):
            field, angle = draw_field(rng, (12 / ratio, 12)), rng.uniform(0.2, np.pi / 2 - 0.2)
            rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            points, test_points = rng.random((150, 2)), rng.random((1000, 2))
            values = field(points) + 0.1 * rng.standard_normal(150)
            turned, aligned, kriged = (
                compute_rms(mean - field(test_points))
                for mean in (
                    predict_with_swarm(points @ rotation, values, test_points @ rotation),
                    predict_with_swarm(points, values, test_points),
                    predict_with_kriging(points @ rotation, values, test_points @ rotation)[0],
                )
            )
            rows.append((turned / aligned, turned / kriged))
        print_row(ratio, *(cell for column in np.transpose(rows) for cell in format_spread(column)))


def benchmark_weights(options):
    """Print the RMSE after 200 noisy readings join 100 precise ones, over the RMSE before."""
    print_header("Noisy readings that say so", "Their noise, over the field's", "Median", "Worst")
    for noise_std in 0.5, 10, 300:
        ratios = []
        for rng in get_generators(options, 80):  # the lattice's phase alone moves a ratio by a quarter
            field, points, test_points = draw_field(rng), rng.random((300, 2)), rng.random((1000, 2))
            std = np.where(np.arange(300) < 100, 0.03, noise_std)
            values = field(points) + std * rng.standard_normal(300)
            mixed, precise = (
                compute_rms(
                    predict_with_swarm(points[:n], values[:n], test_points, std[:n]) - field(test_points)
                )
                for n in (300, 100)
            )
            ratios.append(mixed / precise)
        print_row(noise_std, *format_spread(ratios))


def benchmark_peaks(options):
    """Print the RMSE over kriging's with one tall peak among 300 readings, overall and far from the peak."""
    print_header("A peak", "Its width, in reading spacings", "Median", "Worst", "Far from it", "Worst")
    for width in 0.5, 0.75, 1.0, 1.5:
        rows = []
        for rng in get_generators(options):
            field, centre, points = draw_field(rng), rng.uniform(0.2, 0.8, 2), rng.random((2300, 2))
            distances = np.linalg.norm(points - centre, axis=1) * 300**0.5 / width
            truth = field(points) + 50 * np.exp(-(distances**2) / 2)
            arguments = points[:300], truth[:300] + 0.1 * rng.standard_normal(300), points[300:]
            errors = (
                np.array([predict_with_swarm(*arguments), predict_with_kriging(*arguments)[0]]) - truth[300:]
            )
            rows.append(
                [np.divide(*map(compute_rms, part)) for part in (errors, errors[:, distances[300:] > 5])]
            )
        print_row(width, *(cell for column in np.transpose(rows) for cell in format_spread(column)))


def benchmark_detections(options):
    """Print the map's mean at 12 detections of 1 among 288 readings of 0."""
    print_header("Presence and absence", "Detections", "Mean there, median", "Worst")
    for name, cluster_count in ("One cluster", 1), ("Four clusters", 4), ("Scattered", 12):
        means = []
        for rng in get_generators(options):
            points = rng.random((300, 2))
            distances = np.linalg.norm(points[:, None] - points[:cluster_count], axis=2).min(axis=1)
            rows = distances.argsort()[:12]
            means.append(predict_with_swarm(points, np.isin(np.arange(300), rows) * 1.0, points[rows]).mean())
        print_row(name, *format_spread(means, min))


def benchmark_noise_free_fields(options):
    """Print the RMSE on smooth fields with next to no noise, over that of the program in `--beside`."""
    if not options.beside:
        return
    print_header("Next to no noise", "Readings", "Noise", "Over that beside, median", "Worst")
    for count, noise_std in product((300, 2000, 10_000), (0, 1e-3)):
        ratios = []
        for rng in get_generators(options, 5):
            field, points = draw_field(rng), rng.random((count + 2000, 2))
            table = np.column_stack([points, field(points)])
            table[:count, 2] += noise_std * rng.standard_normal(count)
            rmse, peer_rmse = (
                measure_map_command(program, table[:count], table[count:], "--agents=10", "--in-memory")[0]
                for program in (SWARMSBL_PROGRAM, options.beside)
            )
            ratios.append(rmse / peer_rmse)
        print_row(f"{count:,}", noise_std, *format_spread(ratios))


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "rotation": benchmark_rotation,
            "weights": benchmark_weights,
            "peaks": benchmark_peaks,
            "noise_free": benchmark_noise_free_fields,
            "detections": benchmark_detections,
        },
    )
