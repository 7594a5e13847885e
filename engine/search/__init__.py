"""The search that both trees and every kind of query share.

Compiled, from the top down: `driver` runs queries over one segment; `traversal` walks its nodes;
`runs` scans sketches; `survivors` checks fine sketches; `settle` reads leaves and keeps hits.
`reach` tightens a query's reach; `screening` and `packing` serve filters, and `budgets` serves
`max_pages`. Python's side is `request`, `routes`, `tasks` and `plan`.
"""
