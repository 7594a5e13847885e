"""The benchmark's sections, in the order in which they run. Each fills one table of the page."""

from collections.abc import Callable

from tools.benchmark.run import Run
from tools.benchmark.sections import (
    application,
    budgets,
    cache,
    changes,
    clustering,
    cold,
    files,
    jobs,
    large,
    queries,
    spaces,
    starting,
    trees,
    upkeep,
    warm,
    wide,
)

SECTIONS: dict[str, Callable[[Run], None]] = {
    "warm": warm.nearest,
    "retrieval": warm.retrieval,
    "size": warm.size,
    "threads": warm.threads_over_one,
    "limits": warm.limits,
    "builds": budgets.builds,
    "pages": budgets.page_budgets,
    "cold": cold.cold_queries,
    "cache": cache.bounded_cache,
    "startup": starting.startup,
    "trees": trees.trees,
    "clusterers": trees.clusterers,
    "metrics": queries.metrics,
    "spaces": spaces.spaces,
    "queries": queries.kinds,
    "filters": queries.filters,
    "changes": changes.changes,
    "application": application.application,
    "upkeep": upkeep.upkeep,
    "formats": files.formats,
    "jobs": clustering.whole_jobs,
    "estimators": jobs.estimators,
    "dask": jobs.dask_workers,
    "wide": wide.wide,
    "avx2": warm.avx2_alone,
    "blocks": large.block_sizes,
    "scale": large.scale,
    "budget": large.memory_budget,
    "beyond": large.beyond_memory,
}
LARGE = ("scale", "budget", "beyond")
