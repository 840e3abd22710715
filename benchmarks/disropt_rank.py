"""One MPI rank of DISROPT's average consensus, started by consensus.py.

Usage: disropt_rank.py DIRECTORY ROUND_COUNT
"""

import sys
import time
from pathlib import Path

import numpy as np
from disropt.agents import Agent
from disropt.algorithms import Consensus
from mpi4py import MPI

directory = Path(sys.argv[1])
round_count = int(sys.argv[2])
communicator = MPI.COMM_WORLD
weights = np.load(directory / "weights.npy")[communicator.rank]
neighbours = [peer for peer in np.flatnonzero(weights).tolist() if peer != communicator.rank]
agent = Agent(neighbours, neighbours.copy(), in_weights=weights.tolist())
consensus = Consensus(agent, np.load(directory / f"statistics_{communicator.rank}.npy"))
communicator.Barrier()
start_time = time.perf_counter()
consensus.run(iterations=round_count)
max_elapsed_s = communicator.reduce(time.perf_counter() - start_time, MPI.MAX)
if communicator.rank == 0:
    np.save(directory / "mean.npy", consensus.get_result())
    print(max_elapsed_s)
