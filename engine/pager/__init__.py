"""The pager owns every file's pages, and hands them out checked and counted.

A *block* is M bytes of a file and a *page* is what one block holds. Pages are numbered from 0.

    geometry.py  block sizes, and pageSize = M // S
    checksum.py  CRC32C
    writing.py   writes blocks and their checksums
    counter.py   which distinct pages a query has needed
    report.py    those counts as users read them
    cache.py     the bounded cache
    state.py     an open file, as compiled code holds it
    ahead.py     asks the device for pages before they are needed
    reading.py   hands pages to compiled code
    file.py      opens a file, and hands its pages to Python
    blocks.py    a file that describes itself in a footer
"""
