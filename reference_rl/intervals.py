"""95% confidence intervals over a few seeds. They need SciPy."""

import numpy as np
from numpy.typing import ArrayLike


def margin_of_mean(*samples: ArrayLike) -> np.ndarray:
    """Half the width of the interval of a sample's mean over its first axis, which must hold at least two values.

    With several samples, it is Welch's interval for a sum or difference of their means. A bootstrap's would be far too
    narrow on a few seeds.
    """
    from scipy import stats

    arrays = [np.asarray(sample, float) for sample in samples]
    variances = [array.var(axis=0, ddof=1) / len(array) for array in arrays]  # of each mean
    total = sum(variances)
    with np.errstate(invalid="ignore"):  # 0 / 0 where nothing varies
        freedom = 1 / sum((part / total) ** 2 / (len(array) - 1) for part, array in zip(variances, arrays, strict=True))
    return np.where(total == 0, 0, stats.t.ppf(0.975, freedom) * np.sqrt(total))
