"""The textbook's EM for Gaussians, in float64."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def joint(points, weights, means, matrices):
    """log(weight · density), `(n, K)`."""
    parts = zip(np.asarray(means, float), np.asarray(matrices, float), strict=True)
    return np.log(weights) + np.stack([multivariate_normal(*p).logpdf(points) for p in parts], 1)


def em(points, start, steps, kind="full", hard=False):
    """The weights, means and covariance matrices after so many steps, and the log-likelihood."""
    points, eye = np.asarray(points, float), np.eye(points.shape[1])
    for _ in range(steps):
        logs = joint(points, *start)
        shares = np.exp(logs - logsumexp(logs, 1, keepdims=True))
        shares = np.eye(logs.shape[1])[logs.argmax(1)] if hard else shares
        weights = shares.mean(0)
        full = np.stack([np.cov(points.T, aweights=own, ddof=0) for own in shares.T])
        matrices = {
            "full": full,
            "tied": np.broadcast_to(np.tensordot(weights, full, 1), full.shape),
            "diagonal": full * eye,
            "spherical": np.einsum("kii->k", full)[:, None, None] / len(eye) * eye,
        }
        start = weights, shares.T @ points / shares.sum(0)[:, None], matrices[kind]
    return *start, logsumexp(joint(points, *start), 1).sum()
