"""A stand-in for cuML, which copies the interface of scikit-learn."""

from sklearn.cluster import KMeans

__all__ = ["KMeans"]
