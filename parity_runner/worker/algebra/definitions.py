"""What makes a decomposition right, whatever its order, signs, phases, bases or pivots.

Each definition gives the other side's results their exact structure, such as orthonormal columns, and says
by how much they then miss the matrix. It is all numpy, since torch cannot conjugate inside an op handler.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence, Tuple

import numpy as np

from ..protocol import thresholds

Array = Any  # float64 or complex128, with any leading batch dimensions; None for a result that was not made
Results = Sequence[Array]
Options = Mapping[str, Any]
Definition = Callable[[Array, Results, Results, Options], Tuple[Results, Array]]

# The result whose columns are right with any phase, and the one whose rows follow them.
_VECTORS = {"_linalg_svd": (0, 2), "_linalg_eigh": (1, None), "linalg_eig": (1, None), "linalg_qr": (0, 1)}


def nearest_right(
    family: str, matrix: Array, options: Options, own: Results, theirs: Results, limit: float
) -> tuple[Results, Array]:
    """The right results that are nearest to `theirs`, and by how much theirs miss the matrix, if too much.

    They may miss it by `limit` of its size. For any other matrix of the batch, we give `own` with their order
    and phases. Results that lack their structure altogether miss the whole matrix.
    """
    with np.errstate(all="ignore"):
        own = matched(family, own, theirs)
        exact, miss = DEFINITIONS[family](matrix, own, theirs, options)
        size = np.sqrt(norms(_adjoint(matrix) @ matrix))  # a little over the largest singular value
        is_right = np.asarray((np.linalg.norm(miss, axis=-2).max(-1) <= limit * size) & (size < np.inf))

    def chosen(right: Array, ours: Array) -> Array:
        if right is None or ours is None:
            return ours
        return np.where(is_right.reshape(is_right.shape + (1,) * (ours.ndim - is_right.ndim)), right, ours)

    nearest = [chosen(*pair) for pair in zip(exact, own)]
    return nearest, None if is_right.all() else np.where(np.isfinite(miss), miss, matrix)


def matched(family: str, own: Results, theirs: Results) -> Results:
    """Our results, in the other side's order and with its phases."""
    if family == "linalg_eig":
        own = _reordered(own, _order_like(own[0], np.nan_to_num(theirs[0])))
    if family not in _VECTORS:
        return own
    columns, rows = _VECTORS[family]
    if own[columns] is not None and theirs[columns] is not None:
        overlaps = (own[columns].conj() * theirs[columns]).sum(-2)
    elif rows and own[rows] is not None and theirs[rows] is not None:
        overlaps = (own[rows] * theirs[rows].conj()).sum(-1)
    else:
        return own
    overlaps = np.where(np.isfinite(overlaps) & (overlaps != 0), overlaps, 1)
    return _turned(family, own, overlaps / np.abs(overlaps))


def with_signs(family: str, own: Results, picks: Array) -> Results:
    """Our results, with signs that are given as the position of an element in each column, counted from 1."""
    vectors = own[_VECTORS[family][0]] if family in _VECTORS else None
    if vectors is None or picks.shape != vectors[..., :1, :].shape or np.abs(picks).max() > vectors.shape[-2]:
        return own
    picked = np.take_along_axis(vectors, np.abs(picks) - 1, -2)
    return _turned(family, own, np.where(picked * picks < 0, -1, 1)[..., 0, :])


def another_choice(family: str, own: Results, which: int) -> Results:
    """Results that are as right: every second vector is negated, from the first or the second on."""
    if family == "linalg_eig":
        own = _reordered(own, np.roll(np.indices(own[0].shape)[-1], 1 + which, -1))
    columns, rows = _VECTORS.get(family, (None, None))
    if columns is None or (own[columns] is None and (rows is None or own[rows] is None)):
        return own
    count = own[rows].shape[-2] if rows and own[columns] is None else own[columns].shape[-1]
    return _turned(family, own, np.where(np.arange(count) % 2 == which, -1, 1))


def norms(matrices: Array) -> Array:
    return np.linalg.norm(matrices, axis=(-2, -1))


def _turned(family: str, results: Results, phases: Array) -> Results:
    (columns, rows), turned = _VECTORS[family], list(results)
    if results[columns] is not None:
        turned[columns] = results[columns] * phases[..., None, :]
    if rows and results[rows] is not None:
        count = min(phases.shape[-1], results[rows].shape[-2])
        turned[rows] = results[rows].copy()
        turned[rows][..., :count, :] *= phases[..., :count, None].conj()
    return turned


def _reordered(results: Results, order: Array) -> Results:
    values, vectors = results
    return [
        np.take_along_axis(values, order, -1),
        None if vectors is None else np.take_along_axis(vectors, order[..., None, :], -1),
    ]


def _order_like(own: Array, theirs: Array) -> Array:
    """For each of their values, the position of one of ours. The nearest pairs are made first."""
    count = own.shape[-1]
    apart = np.abs(theirs[..., :, None] - own[..., None, :]).reshape(-1, count, count)
    order, batch = np.zeros((len(apart), count), np.int64), np.arange(len(apart))
    for _ in range(count):
        their_place, place = np.divmod(apart.reshape(len(apart), -1).argmin(-1), count)
        order[batch, their_place] = place
        apart[batch, their_place, :] = apart[batch, :, place] = np.inf
    return order.reshape(own.shape)


def _adjoint(matrix: Array) -> Array:
    return matrix.conj().swapaxes(-1, -2)


def _diagonal(matrix: Array) -> Array:
    return np.diagonal(matrix, axis1=-2, axis2=-1)


def _unless(is_met: Array, matrices: Array) -> Array:
    """The matrices, with NaNs for those that fail a condition. No limit then admits them."""
    return np.where(np.asarray(is_met)[..., None, None], matrices, np.nan)


def _orthonormal(columns: Array) -> Array:
    """The nearest orthonormal columns, by Newton's method. Each step squares their defect."""
    identity = np.eye(columns.shape[-1])
    defect = _adjoint(columns) @ columns - identity
    columns = _unless(norms(defect) < thresholds.NEARLY_ORTHONORMAL, columns)
    for _ in range(4):
        columns = columns - columns @ defect / 2
        defect = _adjoint(columns) @ columns - identity
    return columns


def _from_lower(matrix: Array, mirror: Callable[[Array], Array]) -> Array:
    """LAPACK reads one triangle, and of a Hermitian matrix's diagonal only the real part."""
    half = np.tril(matrix, -1) + matrix * np.eye(matrix.shape[-1]) / 2
    return half + mirror(half)


def _eigh(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    if own[1] is None or theirs[1] is None:
        return own, matrix * 0
    matrix = _from_lower(matrix if options.get("UPLO", "L") in "Ll" else _adjoint(matrix), _adjoint)
    vectors = _orthonormal(theirs[1])
    return [own[0], vectors], matrix @ vectors - vectors * theirs[0][..., None, :]


def _eig(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    if own[1] is None or theirs[1] is None:
        return own, matrix * 0
    vectors = theirs[1] / np.linalg.norm(theirs[1], axis=-2, keepdims=True)
    # A repeated value's vectors need not be orthogonal, but one of them must not be given twice.
    least, own_least = (np.linalg.svd(np.nan_to_num(v), compute_uv=False)[..., -1] for v in (vectors, own[1]))
    miss = matrix @ vectors - vectors * theirs[0][..., None, :]
    return [own[0], vectors], _unless(least >= thresholds.INDEPENDENT * own_least, miss)


def _svd(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    if own[0] is None or theirs[0] is None or theirs[2] is None:
        return own, matrix * 0
    left, right, count = (
        _orthonormal(theirs[0]),
        _adjoint(_orthonormal(_adjoint(theirs[2]))),
        own[1].shape[-1],
    )
    product = (left[..., :count] * theirs[1][..., None, :]) @ right[..., :count, :]
    return [left, own[1], right], matrix - product


def _qr(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    if theirs[0] is None:  # only R was asked for, so take the Q that suits it best
        left, _, right = np.linalg.svd(np.nan_to_num(matrix @ _adjoint(theirs[1])), full_matrices=False)
        basis = left @ right
    else:
        basis = _orthonormal(theirs[0])
    triangle = np.triu(_adjoint(basis) @ matrix)
    return [basis, triangle], matrix - basis @ triangle


def _geqrf(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    """QR, with Q as reflections: their vectors lie below the diagonal, and have a factor each."""
    below, factors, rest = np.tril(theirs[0], -1), theirs[1].copy(), matrix
    for index in range(factors.shape[-1]):
        vector = (below[..., index] + np.eye(matrix.shape[-2])[index])[..., None]
        factor = factors[..., index]
        unitary = 2 * factor.real / (factor.conj() * norms(vector) ** 2)
        factors[..., index] = np.where(factor == 0, 0, unitary)
        rest = rest - factors[..., index, None, None].conj() * vector @ (_adjoint(vector) @ rest)
    return [np.triu(rest) + below, factors], np.tril(rest, -1)


def _factors_miss(permuted: Array, lower: Array, upper: Array, options: Options) -> Array:
    """Partial pivoting keeps L's elements within 1. A complex pivot is chosen by the sum of its two parts."""
    most = (2**0.5 if np.iscomplexobj(lower) else 1) * (1 + thresholds.TIED_PIVOT)
    is_pivoted = (np.abs(lower) <= most).all((-2, -1)) | (not options.get("pivot", True))
    return _unless(is_pivoted, permuted - lower @ upper)


def _lu(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    identity = np.eye(matrix.shape[-2])
    order = identity if theirs[0] is None else (theirs[0].real == 1) * 1.0
    lower, upper = np.tril(theirs[1], -1) + np.eye(*theirs[1].shape[-2:]), np.triu(theirs[2])
    miss = _factors_miss(_adjoint(order) @ matrix, lower, upper, options)
    is_permutation = (_adjoint(order) @ order == identity).all((-2, -1))
    return [order, lower, upper + np.triu(miss)[..., : upper.shape[-2], :]], _unless(is_permutation, miss)


def _lu_factor(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    packed, pivots, info = theirs
    rows, count, permuted = matrix.shape[-2], pivots.shape[-1], matrix.copy()
    for index in range(count):
        other = np.clip(pivots[..., index, None, None].astype(np.int64) - 1, 0, rows - 1)
        row = permuted[..., index : index + 1, :].copy()
        permuted[..., index : index + 1, :] = np.take_along_axis(permuted, other, -2)
        np.put_along_axis(permuted, other, row, -2)
    lower, upper = np.tril(packed[..., :count], -1) + np.eye(rows, count), np.triu(packed[..., :count, :])
    miss = _factors_miss(permuted, lower, upper, options)
    is_sound = ((pivots >= 1) & (pivots <= rows)).all(-1) & ((info > 0) == (_diagonal(upper) == 0).any(-1))
    return [packed + np.triu(miss), pivots, info], _unless(is_sound, miss)


def _ldl(matrix: Array, own: Results, theirs: Results, options: Options) -> tuple[Results, Array]:
    packed, pivots, info = theirs
    mirror = _adjoint if options.get("hermitian") else lambda each: each.swapaxes(-1, -2)
    miss = _from_lower(matrix, mirror)
    for index in np.ndindex(*matrix.shape[:-2]):
        miss[index] -= _ldl_product(packed[index], pivots[index].astype(np.int64), mirror)
    miss[info > 0] = 0  # it reports a zero pivot, and LAPACK then leaves the rest unfinished
    is_sound = (info == 0) | (_diagonal(packed) == 0).any(-1)
    return [np.tril(packed) + miss * np.eye(miss.shape[-1]), pivots, info], _unless(is_sound, miss)


def _ldl_product(packed: Array, pivots: Array, mirror: Callable[[Array], Array]) -> Array:
    """The matrix that LAPACK's factors stand for. A negative pivot marks a block of two rows."""
    product, end = np.zeros_like(packed), len(pivots)
    while end:
        start, other = end - (1 if pivots[end - 1] > 0 else 2), abs(pivots[end - 1]) - 1
        if start < 0 or not start <= other < len(pivots) or pivots[start] != pivots[end - 1]:
            return product * np.nan
        columns = np.vstack([np.eye(end - start), packed[end:, start:end]])
        product[start:, start:] += (
            columns @ _from_lower(packed[start:end, start:end], mirror) @ mirror(columns)
        )
        product[[end - 1, other]] = product[[other, end - 1]]
        product[:, [end - 1, other]] = product[:, [other, end - 1]]
        end = start
    return product


DEFINITIONS: dict[str, Definition] = {
    "_linalg_eigh": _eigh,
    "linalg_eig": _eig,
    "_linalg_svd": _svd,
    "linalg_qr": _qr,
    "geqrf": _geqrf,
    "linalg_lu": _lu,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_ldl_factor_ex": _ldl,
}
