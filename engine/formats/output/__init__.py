"""Writers for results and for exported rows. Importing this package imports pyarrow."""

from engine.formats.output.results import RESULT_FORMATS, ResultWriter, open_results
from engine.formats.output.rows import ROW_FORMATS, Exported, write_rows

__all__ = ["RESULT_FORMATS", "ROW_FORMATS", "Exported", "ResultWriter", "open_results", "write_rows"]
