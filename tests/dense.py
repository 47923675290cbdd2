"""Reference solutions by dense linear algebra. They share no code with the package."""

from functools import reduce

import numpy as np


def count_padding(cells, edge):
    return int(np.ceil(cells / 4)) if edge == "free" else 0


def build_second_difference(cells, edge):
    """Return −∂² as a matrix on the padded axis."""
    size = cells + 2 * count_padding(cells, edge)
    matrix = np.zeros((size, size))
    for cell in range(size):
        matrix[cell, cell] += 2
        for other in (cell - 1, cell + 1):
            if 0 <= other < size or edge == "periodic":
                matrix[cell, other % size] -= 1
            else:
                matrix[cell, cell] -= -1 if edge == "zero" else 1
    return matrix * cells**2


def build_laplacian(shape, edges, weights):
    parts = [build_second_difference(*axis) for axis in zip(shape, edges, strict=True)]
    identities = [np.eye(len(part)) for part in parts]
    return sum(
        weight * reduce(np.kron, [*identities[:axis], parts[axis], *identities[axis + 1 :]])
        for axis, weight in enumerate(weights)
    )


def build_laplacian_prior(shape, edges, coefficients, weights):
    """Return v·K on the padded lattice."""
    operator = build_laplacian(shape, edges, weights)
    powers = (c * np.linalg.matrix_power(operator, k) for k, c in enumerate(coefficients))
    return sum(powers) / np.prod(shape)


def build_matern_prior(shape, edges, lengths, amplitude, smoothness):
    """Return v·K on the padded lattice."""
    values, vectors = np.linalg.eigh(build_laplacian(shape, edges, np.square(lengths)))
    precisions = (2 * smoothness + values) ** (smoothness + len(shape) / 2)
    return (vectors * precisions * np.mean(1 / precisions) / amplitude**2) @ vectors.T


def build_crop_matrix(shape, edges):
    """Return the matrix that drops the padding."""
    paddings = [count_padding(*axis) for axis in zip(shape, edges, strict=True)]
    return reduce(np.kron, [np.eye(n, n + 2 * p, p) for n, p in zip(shape, paddings, strict=True)])


def solve_softmax(counts, y_ndim, edges, prior):
    """Return the MAP field, its energy, and ln det(I + K⁻¹H), by damped Newton steps."""
    crop = build_crop_matrix(counts.shape, edges)
    by_x = counts.reshape(-1, int(np.prod(counts.shape[-y_ndim:])))

    def evaluate(padded):
        weights = np.exp((crop @ padded).reshape(by_x.shape))
        mass = weights / weights.sum(axis=1, keepdims=True)
        return 0.5 * padded @ prior @ padded - np.sum(by_x * np.log(mass * mass.shape[1])), mass

    padded = np.zeros(len(prior))
    for _ in range(100):
        energy, mass = evaluate(padded)
        data = np.zeros((counts.size, counts.size))
        for x, (row, total) in enumerate(zip(mass, by_x.sum(axis=1), strict=True)):
            cells = slice(x * len(row), (x + 1) * len(row))
            data[cells, cells] = total * (np.diag(row) - np.outer(row, row))
        hessian = prior + crop.T @ data @ crop
        cell_gradient = by_x.sum(axis=1, keepdims=True) * mass - by_x
        gradient = prior @ padded + crop.T @ cell_gradient.ravel()
        step = np.linalg.solve(hessian, -gradient)
        if -gradient @ step < 1e-15:
            break
        while evaluate(padded + step)[0] > energy + 1e-9:
            step /= 2
        padded = padded + step
    log_determinant = np.linalg.slogdet(hessian)[1] - np.linalg.slogdet(prior)[1]
    return (crop @ padded).reshape(counts.shape), energy, log_determinant
