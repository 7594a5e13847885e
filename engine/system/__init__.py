"""Every call to the operating system, and all that differs between Linux, macOS and Windows.

console.py    signals and standard streams
files.py      writing, syncing, renaming and removing
locks.py      the lock on a folder
maps.py       mapped files
process.py    this process's limits, its counters and its forks
"""
