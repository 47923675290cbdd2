"""A Chebyshev series in one or two columns: a location far more precise than a table can hold."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import mul
from typing import NamedTuple

from fieldfit.frames.cdf_transform import align_members
from fieldfit_kernels.backend import Array, namespace

MAX_DEGREES = {1: 63, 2: 19}
"""The greatest total degree, by the number of columns. It resolves about 15 or 3 oscillations to
six digits. A store holds coefficients in the order of `TERM_DEGREES`, so a greater degree must
only append terms."""
TERM_DEGREES = {
    ndim: sorted((d for d in product(range(limit + 1), repeat=ndim) if sum(d) <= limit), key=sum)
    for ndim, limit in MAX_DEGREES.items()
}
"""The degree in each column of each term, in ascending order of total degree."""


class Polynomial(NamedTuple):
    """A series on a box, and constant outside it. The arrays may have a leading member axis."""

    centre: Array
    half_width: Array
    """(column,): the box, in the data's units."""
    coefficients: Array
    """(term,)."""

    @property
    def ndim(self) -> int:
        return int(self.centre.shape[-1])

    def evaluate(self, columns: Sequence[Array]) -> Array:
        """Return the series at `columns`, which broadcast."""
        terms = enumerate(self.iter_terms(columns))
        return sum(
            align_members(self.coefficients[..., index], term) * term for index, term in terms
        )

    def iter_terms(self, columns: Sequence[Array]) -> Iterator[Array]:
        """Yield the function of each coefficient at `columns`."""
        xp, factors = namespace(self.centre), []
        term_degrees = TERM_DEGREES[self.ndim][: self.coefficients.shape[-1]]
        for axis, column in enumerate(columns):
            centre, half_width = (align_members(part[..., axis], column) for part in self[:2])
            scaled = ((column - centre) / half_width).clip(-1, 1)
            chebyshev = [xp.ones(scaled.shape), scaled]
            while len(chebyshev) <= sum(term_degrees[-1]):
                chebyshev.append(2 * scaled * chebyshev[-1] - chebyshev[-2])
            factors.append(chebyshev)
        for degrees in term_degrees:
            yield reduce(mul, (each[degree] for each, degree in zip(factors, degrees, strict=True)))
