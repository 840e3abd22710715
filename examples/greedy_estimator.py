"""An estimator that selects a fixed number of bases, one at a time.

    swarmsbl run sinc --plugin examples/greedy_estimator.py --set estimator.method=greedy

Each step adds the basis that is most correlated with the residual, as in orthogonal matching pursuit.
It needs only the summed D and c: Φᵀ(y − Φw) = c − Dw.
"""

import numpy as np

from swarmsbl import extend


@extend.estimator("greedy")
def estimate_greedy(swarm, problem, bases=30):
    """Select up to `bases` bases for `problem`, and return the posterior with the number of steps."""
    stats = problem.total
    if problem.noise_std is None:
        raise extend.Refusal("greedy does not estimate the noise. Set estimator.noise_std.")
    norms = np.sqrt(np.maximum(stats.gram.diagonal(), 1e-12))
    # Where γ has no bound, one basis may explain all the readings.
    prior_variances = np.where(np.isinf(problem.max_variance), stats.yy / norms**2, problem.max_variance)
    gamma = np.zeros(stats.size)
    posterior = extend.posterior_at(stats, gamma, problem.noise_std)
    for _ in range(min(bases, stats.size)):
        support = posterior.support
        correlation = np.abs(stats.c - stats.gram.columns(support) @ posterior.weights[support]) / norms
        correlation[support] = -1
        best_index = correlation.argmax()
        gamma[best_index] = prior_variances[best_index]
        posterior = extend.posterior_at(stats, gamma, problem.noise_std)
    return extend.Fit(posterior, {"steps": len(posterior.support)})
