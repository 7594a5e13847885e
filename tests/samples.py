"""Rows and queries that are hard on bounds, and the sizes that reach each level of the cascade."""

import numba
import numpy as np

from engine.settings import MAX_MAGNITUDE
from tests.oracle import root_of_gaps

_COMPILED = numba.njit(root_of_gaps)

# By float type: an offset that leaves few digits, a huge scale, a tiny one, and a subnormal one.
_EXTREMES = {
    "float64": (1e13, 1e145, 1e-160, 1e-318),
    "float32": (3e5, 1e35, 1e-30, 1e-42),
    "float16": (500.0, 1e3, 1e-3, 3e-7),
}

KINDS = (
    "clusters",
    "noise",
    "ties",
    "duplicates",
    "near_duplicates",
    "constant_columns",
    "equal",
    "offset",
    "huge",
    "tiny",
    "subnormal",
    "outliers",
    "uneven_columns",
    "uneven_rows",
)


def clusters(random, rows, columns):
    """Blobs whose variance falls from axis to axis, as in real data, in a random orientation."""
    rank = min(columns, 96)
    blobs = 2 * random.normal(size=(12, rank))[random.integers(12, size=rows)]
    latent = (blobs + random.normal(size=(rows, rank))) / np.sqrt(1 + np.arange(rank))
    return latent @ np.linalg.qr(random.normal(size=(columns, rank)))[0].T


def _floats(kind, random, rows, columns, dtype):
    offset, huge, tiny, subnormal = _EXTREMES.get(dtype, (0.0, 1.0, 1.0, 1.0))
    values = clusters(random, rows, columns)
    match kind:
        case "noise":
            return random.normal(size=values.shape)
        case "ties":
            return random.integers(-1, 3, size=values.shape).astype(float)
        case "duplicates":
            return values[np.minimum(random.geometric(0.2, rows), rows) - 1]
        case "near_duplicates":
            flat = random.normal(size=(rows // 2 + 1, 3)) @ random.normal(size=(3, columns))
            return flat[np.arange(rows) // 2] * (1 + 1e-6 * random.normal(size=values.shape))
        case "constant_columns":
            values[:, ::2] = 0.1
        case "equal":
            values[:] = values[0]
        case "offset":
            values += offset
        case "huge" | "tiny" | "subnormal":
            values *= {"huge": huge, "tiny": tiny, "subnormal": subnormal}[kind]
        case "outliers":
            values[random.integers(rows, size=4)] *= np.minimum([[3], [30], [1e3], [1e7]], huge)
        case "uneven_columns":
            values *= np.minimum(10.0 ** random.uniform(-6, 6, columns), huge)
        case "uneven_rows":
            values *= np.minimum(10.0 ** random.uniform(-6, 6, (rows, 1)), huge)
    return values


def _measurable(values, metric):
    if metric == "cosine":
        values[~values.any(axis=1), 0] = 1
    if metric == "correlation":
        is_constant = (values == values[:, :1]).all(axis=1)
        values[is_constant, 0] = values[is_constant, 0] == 0
    if metric == "haversine":
        for column, most in enumerate((90, 360)):
            values[:, column] = np.clip(values[:, column].astype(float), -most, most)
    return values


def rows_of(kind, random, rows, columns, dtype="float32", metric="euclidean"):
    values = _floats(kind, random, rows, columns, dtype)
    if np.dtype(dtype).kind != "f":
        limits = np.iinfo(dtype)
        values = np.clip(values * (40 / np.abs(values).mean()) + limits.min + 128, limits.min, limits.max)
    elif metric == "haversine" and kind in ("clusters", "noise", "ties"):
        values *= (45, 90)  # past both poles and the date line
    rows = values.astype(dtype)
    if metric == "jaccard" and kind in KINDS[::2]:  # sparse, with counts that differ, down to none
        rows = np.packbits(np.unpackbits(rows, axis=1) & (random.random(8 * columns) < 0.1), axis=1)
        rows[np.arange(columns) >= random.integers(2 * columns, size=(len(rows), 1))] = 0
    return _measurable(rows, metric)


HOSTILE = ("one_hot", "far_clusters", "fill_value", "heavy_tails", "every_magnitude")


def hostile_rows(kind, random, rows, columns):
    """Float64 rows that strain the codes of planes, their origins, or the range of float32."""
    values = clusters(random, rows, columns)
    match kind:
        case "one_hot":
            return np.eye(columns)[random.integers(columns, size=rows)] * random.lognormal(size=(rows, 1))
        case "far_clusters":
            return values + 10.0 ** random.integers(3, 9) * np.eye(columns)[np.arange(rows) % 3]
        case "fill_value":
            return np.where(random.random(values.shape) < 0.1 / columns, 9.96921e36, values)
        case "heavy_tails":
            return random.standard_cauchy((rows, columns)) ** 3
    return values * 10.0 ** random.integers(-40, 40, size=(rows, 1))


def layout_for(metric, columns, dtype):
    bits = (min(columns, 40), "uint8")
    layouts = {
        "haversine": (2, dtype),
        "hamming": bits,
        "jaccard": bits,
        "correlation": (max(columns, 2), dtype),
    }
    return layouts.get(metric, (columns, dtype))


def metric_options(metric, rows, random):
    """For `build`: one of METRIC_CODES, with parameters that suit the rows."""
    columns = rows.shape[1]
    match metric:
        case "minkowski":
            return {"metric": metric, "metric_params": {"p": random.choice([1.125, 1.5, 3, 3, 4.625, 40])}}
        case "mahalanobis":  # now and then singular
            root = random.normal(size=(columns, columns - random.choice([0, 0, columns // 2])))
            return {"metric": metric, "metric_params": {"VI": root @ root.T}}
        case "periodic":
            sizes = np.ptp(rows.astype(float), axis=0) * random.choice([0.01, 0.3, 1, 1, 50], columns)
            periods = np.where(random.random(columns) < 0.2, np.inf, sizes.clip(1e-150, 1e150))
            return {"metric": "euclidean", "metric_params": {"period": periods}}
        case "function":
            return {"metric": _COMPILED, "tree": "vptree"}
    return {"metric": metric}


def function_in(options):
    """What `open` takes as the metric of an index that was built with these."""
    return options["metric"] if callable(options["metric"]) else None


def queries_for(rows, random, metric="euclidean", scales=None):
    """Thirteen float64 queries: stored rows, rows nudged, midpoints, the origin, and ever farther out."""
    a, b = rows[random.integers(len(rows), size=(2, 13))].astype(np.float64)
    if metric in ("hamming", "jaccard"):
        a[3:7, 0], a[7:11], a[11], a[12] = b[3:7, 0], random.integers(256, size=a[7:11].shape), 0, 255
        return a
    steps = np.array([0, 0, 1e-9, 1e-3, 0.5, 0.5, 0, 3, 100, 1e4, 1e6, 1e8, 1e11])[:, None]
    direction = np.where(a == b, a * random.normal(size=a.shape), b - a)
    queries = a + steps * direction
    queries[6] = 0
    # In standardized units too, a square must stay finite.
    most = MAX_MAGNITUDE * np.minimum(scales or 1.0, 1.0)
    return _measurable(np.clip(queries, -most, most), metric)


# The kind of data, its rows and columns, and the options to build with.
LEVELS = {
    "plain": ("clusters", 100, 5, {"block_size": 512}),
    "plain_deep": ("clusters", 6000, 6, {"sketches": False, "block_size": 512, "clustering": "kmeans"}),
    "grid": ("clusters", 9000, 3, {}),
    "grid_swept": ("clusters", 9000, 40, {"metric": "manhattan"}),
    "principal": ("noise", 9000, 72, {"dtype": "int8"}),
    "fine": ("clusters", 9000, 160, {}),
    "bits": ("clusters", 9000, 10, {"metric": "hamming", "dtype": "uint8"}),
}


def level_rows(level):
    """The rows that reach a level, and the options that go with them."""
    kind, rows, columns, options = LEVELS[level]
    return rows_of(kind, np.random.default_rng(0), rows, columns, options.get("dtype", "float32")), options


def level_of(index):
    """The largest segment's kind of sketch. Planes are "fine" if some are coded from an origin."""
    return "fine" if index.snapshot.parts[0].segment.header.origins else index.info.sketch
