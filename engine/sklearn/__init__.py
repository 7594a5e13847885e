"""scikit-learn's neighbour estimators and DBSCAN, on a nearpage index."""

from engine.sklearn.cluster import DBSCAN
from engine.sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsTransformer,
)

__all__ = [
    "DBSCAN",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsTransformer",
]
