"""Field maps: their bases, the prior on the weights, and the predictive variance."""
