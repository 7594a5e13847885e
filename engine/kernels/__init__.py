"""The small language that the engine's compiled code is written in, and the routines all of it shares.

Read `compiler`, `spans`, `structs` and `lanes` for the language; `distances` defines every answer.
`target`, `fingerprint`, `cache` and `shortcuts` serve the compiler.
"""
