"""Finding an id's position, through the look-up region."""

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Longs, as_ints, as_longs, part
from engine.pager.reading import PageFile, check_page, refuse
from engine.segment.layout import Header, Regions


@inline
def _item(file: PageFile, first_page: int, index: int, size: int) -> Bytes:
    check_page(file, first_page + quotient(index * size, file.block_size))
    return part(file.data, first_page * file.block_size + index * size, size)


@inline
def _position_ranked(file: PageFile, header: Header, regions: Regions, rank: int) -> int:
    position = as_ints(_item(file, regions.lookup, rank, 4))[0]
    if not 0 <= position < header.positions:
        refuse(file, regions.lookup + quotient(4 * rank, file.block_size))
    return position


@EntryPoint
def find_positions(file: PageFile, header: Header, regions: Regions, ids: Longs, out: Longs) -> None:
    """Write each id's position, or -1."""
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
        else:
            low = 0
        low = greater(low, header.rows - 1 - (header.greatest_id - wanted))
        while low < high:
            middle = (low + high) >> 1
            if (
                as_longs(_item(file, regions.ids, _position_ranked(file, header, regions, middle), 8))[0]
                < wanted
            ):
                low = middle + 1
            else:
                high = middle
        position = _position_ranked(file, header, regions, low)
        has_gaps = header.greatest_id - header.least_id >= header.rows
        if not has_gaps or as_longs(_item(file, regions.ids, position, 8))[0] == wanted:
            out[index] = position
