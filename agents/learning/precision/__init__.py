"""Block-sparse inverse covariance for vector networks. The entry point is `fit.block_precision`."""
