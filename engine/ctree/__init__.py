"""The CTree: clusters, split around medoids, bounded by spheres and boxes."""
