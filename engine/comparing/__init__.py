"""Measuring indexes on a user's own rows, beside a plain scan.

`rows` reads and divides the input, `settings` lists the combinations, `trials` builds and measures each,
`scans` is what they are checked and compared against, and `table` holds the results.
"""
