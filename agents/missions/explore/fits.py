"""Each step's fit. One robot searches for γ and broadcasts it, and each robot solves for the weights."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np

from ....protocols.collectives import Swarm
from ....protocols.core.requests import Array, Talk
from ....protocols.encoding.integer_codec import LatticeCodec
from ...learning.fmlm.solve import fmlm
from ...learning.maps.model import MapPredictor
from ...learning.posterior import Posterior, posterior_at

STEPS_PER_OCTAVE = 8
"""The resolution of log γ. A γ then takes under a byte, and the map moves by about 1% of its error bar."""

_get_list_code = cache(LatticeCodec.for_list)


class FitSummary(NamedTuple):
    """The first member's fit of a sum, which the others would need ten times a weight solve to repeat."""

    parameters: tuple[float, ...]
    gamma: Array


def broadcast_fit_summary(
    swarm: Swarm, evaluate_fit: Callable[[], FitSummary], basis_count: int
) -> Talk[FitSummary]:
    """Call `evaluate_fit` on the first member, and return its summary on all, with γ quantized."""
    block = b""
    if swarm.me == swarm.members[0]:
        block = _encode_summary((yield from swarm.work(evaluate_fit)))
    return _decode_summary((yield from swarm.broadcast_bytes(block)), basis_count)


def run_fmlm(predictor: MapPredictor, initial_gamma: Array | None = None) -> Posterior:
    """Return the FMLM posterior for `predictor`, starting from `initial_gamma` or the predictor's."""
    initial_gamma = predictor.initial_gamma if initial_gamma is None else initial_gamma
    return fmlm(
        predictor.statistics, predictor.noise_std, max_variance=predictor.max_variances, start=initial_gamma
    )


def solve_at_gamma(swarm: Swarm, predictor: MapPredictor, gamma: Array) -> Talk[Posterior]:
    """Return the posterior of `predictor` at `gamma`, clipped to its bounds."""
    bounded_gamma = np.minimum(gamma, predictor.max_variances)
    return swarm.run_shared_task(
        partial(posterior_at, predictor.statistics, bounded_gamma, predictor.noise_std)
    )


def run_final_fit(swarm: Swarm, predictor: MapPredictor) -> Talk[Posterior]:
    """Return each member's own FMLM fit from scratch, which does not depend on the readings' order."""
    return swarm.run_shared_task(partial(run_fmlm, predictor))


def _encode_summary(summary: FitSummary) -> bytes:
    """Quantize γ in `summary` as logarithmic steps below its maximum: 1 for the maximum, 0 if pruned.

    γ is rounded up, so a γ at its bound stays there.
    """
    parameters, gamma = summary
    codes, max_gamma = np.zeros(len(gamma), np.int64), gamma.max()
    codes[gamma > 0] = 1 + STEPS_PER_OCTAVE * np.log2(max_gamma / gamma[gamma > 0])
    return msgspec.msgpack.encode(
        (tuple(map(float, parameters)), float(max_gamma), _get_list_code(len(codes)).encode(codes))
    )


def _decode_summary(block: bytes, basis_count: int) -> FitSummary:
    """Invert `_encode_summary` for `block`, which has `basis_count` values of γ."""
    parameters, max_gamma, code_block = msgspec.msgpack.decode(
        block, type=tuple[tuple[float, ...], float, bytes]
    )
    codes = _get_list_code(basis_count).decode(code_block)
    return FitSummary(
        parameters, np.where(codes > 0, max_gamma * np.exp2((1 - codes) / STEPS_PER_OCTAVE), 0.0)
    )
