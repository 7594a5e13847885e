"""Finding an id's position, through the look-up region."""

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Longs, as_ints, as_longs, subspan
from engine.pager.file import Reader, begin_reading
from engine.pager.reading import read_page
from engine.pager.state import refuse
from engine.segment.layout import Header, Regions


@inline
def _item(reader: Reader, first_page: int, index: int, size: int) -> Bytes:
    pages = quotient(index * size, reader.file.block_size)
    content = read_page(reader.file, reader.tally, reader.cursor, first_page + pages)
    return subspan(content, index * size - pages * reader.file.block_size, size)


@inline
def _position_ranked(reader: Reader, header: Header, regions: Regions, rank: int) -> int:
    position = as_ints(_item(reader, regions.lookup, rank, 4))[0]
    if not 0 <= position < header.positions:
        refuse(reader.file, regions.lookup + quotient(4 * rank, reader.file.block_size))
    return position


@inline
def _id_at(reader: Reader, regions: Regions, position: int) -> int:
    return as_longs(_item(reader, regions.ids, position, 8))[0]


@EntryPoint
def find_positions(reader: Reader, header: Header, regions: Regions, ids: Longs, out: Longs) -> None:
    """Write each id's position, or -1."""
    begin_reading(reader, False)
    low = 0
    for index in range(len(ids)):
        wanted, out[index] = ids[index], -1
        if not header.least_id <= wanted <= header.greatest_id:
            low = -1
            continue
        # Ids are distinct, which confines a rank: to one place if they have no gaps, and to just
        # after the last one's if they are asked for in order.
        high = lesser(wanted - header.least_id, header.rows - 1)
        if index and low >= 0 and ids[index - 1] <= wanted:
            high = low + lesser(wanted - ids[index - 1], high - low)
            stride = quotient(header.rows, len(ids)) + 1  # the usual step between their ranks
        else:
            low, stride = 0, header.rows
        low = greater(low, header.rows - 1 - (header.greatest_id - wanted))
        while low < high:
            middle = lesser((low + high) >> 1, low + stride)
            if _id_at(reader, regions, _position_ranked(reader, header, regions, middle)) < wanted:
                low, stride = middle + 1, lesser(2 * stride, header.rows)
            else:
                high = middle
        position = _position_ranked(reader, header, regions, low)
        has_gaps = header.greatest_id - header.least_id >= header.rows
        if not has_gaps or _id_at(reader, regions, position) == wanted:
            out[index] = position
