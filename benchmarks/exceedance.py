"""Measure the calibration of `--threshold`: of the points given 90%, how many exceed the limit.

Each field is random, with its own range, smoothness and number of readings. Its limits are 19 of its own
quantiles, and a point counts as given 90% if its probability is from 85% to 95%.
"""

from measure import parse_arguments, print_header, print_row  # isort: skip

import numpy as np
from kriging import predict_with_kriging
from matplotlib import cbook
from scipy.special import ndtr

import swarmsbl

FIELD_KINDS = (
    *("smooth", "rough", "noisy", "precise", "tracks", "log-normal", "clustered", "few readings"),
    *("peaks", "terrain", "changing", "3-D", "drifting sensor"),
)
FIRST_SEED = 100  # lower seeds were used to design the variance
TEST_POINT_COUNT, FREQUENCY_COUNT = 2000, 1000
LIMIT_QUANTILES = np.linspace(0.05, 0.95, 19)


def sample_field(kind, points, rng):
    """Return a random field of `kind` with variance 1 at `points`, which are in the unit square or cube."""
    if kind == "peaks":
        distances = np.linalg.norm(points[:, None] - rng.random((6, 2)), axis=2) / rng.uniform(0.03, 0.1, 6)
        field = np.exp(-(distances**2) / 2).sum(axis=1)
    elif kind == "terrain":
        from scipy.ndimage import map_coordinates

        elevation = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
        field = map_coordinates(elevation, (rng.uniform(0, 140, 2) + rng.uniform(60, 200) * points).T)
    else:  # a Matérn kernel's spectral density is Student's t with 2ν degrees of freedom
        degrees = {"smooth": 1000, "rough": 1}.get(kind) or rng.choice([3, 5, 1000])
        frequencies = rng.normal(0, rng.uniform(4, 10), (points.shape[1], FREQUENCY_COUNT))
        frequencies /= np.sqrt(rng.chisquare(degrees, FREQUENCY_COUNT) / degrees) * (points.shape[1] - 1)
        field = np.cos(points @ frequencies + rng.uniform(0, 2 * np.pi, FREQUENCY_COUNT)).sum(axis=1)
    return field / field.std()


def build_survey(kind, seed):
    """Return the readings' points and values, the test points, and the true field at those."""
    rng = np.random.default_rng([FIELD_KINDS.index(kind), seed])
    count = int(np.exp(rng.uniform(*np.log((25, 80) if kind == "few readings" else (150, 800)))))
    points = rng.random((count + TEST_POINT_COUNT, 3 if kind in ("changing", "3-D") else 2))
    noise = {"noisy": 0.7, "precise": 0.01}.get(kind, 0.2) * rng.standard_normal(count)
    if kind == "clustered":
        points[:count] = rng.choice(rng.random((12, 2)), count) + rng.normal(0, 0.05, (count, 2))
    elif kind in ("tracks", "drifting sensor"):
        progress = np.linspace(0, 1, count)
        points[:count] = np.column_stack([np.abs(rng.integers(8, 16) * progress % 2 - 1), progress])
    if kind == "drifting sensor":  # half of the noise variance is shared by 25 successive readings
        noise = (noise + np.convolve(rng.normal(0, 0.2 / 5, count + 24), np.ones(25), "valid")) / 2**0.5
    field = sample_field(kind, points, rng)
    values, truth = field[:count] + noise, field[count:]
    if kind == "log-normal":
        values, truth = np.exp(values), np.exp(truth)
    return points[:count], values, points[count:], truth


def predict_with_swarm(kind, points, values, test_points, limits):
    """Return the swarm's probability of exceeding each of `limits` at `test_points`, one row per limit."""
    is_changing = kind == "changing"
    columns = dict(zip(("x", "y", "time" if is_changing else "z"), points.T, strict=False))
    options = {"3-D": {"z": "z"}, "log-normal": {"transform": "log"}, "changing": {"time": "time"}}.get(kind)
    field_map = swarmsbl.map_survey(
        columns | {"value": values}, "value", overrides={"swarm.agents": 2}, in_memory=True, **options or {}
    ).get_field_map()
    positions, times = (test_points[:, :2], test_points[:, 2]) if is_changing else (test_points, None)
    return np.array(list(field_map.predict_layers(positions, times, limits.tolist()).values())[3:])


def predict_with_peer(kind, points, values, test_points, limits, nu):
    """Return the same from kriging with the Matérn smoothness `nu`. It treats a time as a third axis."""
    if kind == "log-normal":
        values, limits = np.log(values), np.log(limits)
    mean, std = predict_with_kriging(points, values, test_points, nu=nu, includes_noise=False)
    return ndtr((mean - limits[:, None]) / std)


def score_probabilities(probabilities, is_exceeded):
    """Return the fraction of the points given 90% that exceed their limit, and the Brier score of all."""
    return is_exceeded[np.abs(probabilities - 0.9) < 0.05].mean(), np.mean((probabilities - is_exceeded) ** 2)


def format_fractions(fractions):
    """Return the median of `fractions`, and their range."""
    return "{:.0%} ({:.0%}–{:.0%})".format(*np.quantile(fractions, [0.5, 0, 1]))


if __name__ == "__main__":
    options = parse_arguments(__doc__, only={"choices": FIELD_KINDS})
    seeds, all_scores = range(FIRST_SEED, FIRST_SEED + (3 if options.quick else 12)), []
    print_header(
        f"Of the points given 90%, those that exceed: the median (and range) over {len(seeds)} fields",
        *("Field", "swarmsbl", "Kriging, ν = ½", "Kriging, ν = 5/2"),
        *("Fields within 85–95%", "Brier score, over ν = ½", "over ν = 5/2"),
    )

    def print_scores(name, scores):
        fractions, brier_scores = np.transpose(scores)
        print_row(
            name,
            *map(format_fractions, fractions),
            ", ".join(f"{np.mean(np.abs(row - 0.9) <= 0.05):.0%}" for row in fractions),
            *(f"{np.median(brier_scores[0] / row):.2f}" for row in brier_scores[1:]),
        )

    for kind in [options.only] if options.only else FIELD_KINDS:
        scores = []
        for seed in seeds:
            *survey, truth = build_survey(kind, seed)
            limits = np.quantile(truth, LIMIT_QUANTILES)
            predictions = [predict_with_swarm(kind, *survey, limits)]
            predictions += [predict_with_peer(kind, *survey, limits, nu) for nu in (0.5, 2.5)]
            scores.append([score_probabilities(item, truth > limits[:, None]) for item in predictions])
        print_scores(kind, scores)
        all_scores += scores
    print_scores("all", all_scores)
