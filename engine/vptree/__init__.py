"""The VP-tree: clusters, halved around vantage points, bounded by shells."""
