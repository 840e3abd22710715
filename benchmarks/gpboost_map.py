"""Map a survey with gpboost on all cores, and print its held-out scores as `swarmsbl map --json` does.

    python benchmarks/gpboost_map.py TRAIN.csv TEST.csv

It uses the kernel of `predict_with_kriging`, in Vecchia's approximation with 20 neighbours.
"""

import json
import os
import sys

import numpy as np
from gpboost import GPModel

if __name__ == "__main__":
    train, test = (np.loadtxt(file, delimiter=",", skiprows=1) for file in sys.argv[1:])
    offset, scale = train[:, 2].mean(), train[:, 2].std()
    model = GPModel(
        gp_coords=train[:, :2],
        cov_function="exponential",
        gp_approx="vecchia",
        num_neighbors=20,
        num_parallel_threads=os.process_cpu_count(),
    )
    model.fit(y=(train[:, 2] - offset) / scale)
    prediction = model.predict(gp_coords_pred=test[:, :2], predict_var=True)
    errors, std = prediction["mu"] * scale + offset - test[:, 2], np.sqrt(prediction["var"]) * scale
    scores = {"rmse": np.sqrt(np.mean(errors**2)), "coverage": np.mean(np.abs(errors) <= 1.959964 * std)}
    print(json.dumps({"estimate": scores}))
