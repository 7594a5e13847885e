"""A segment: one immutable file of rows, with their tree, sketches and ids."""

from engine.segment.reader import Segment
from engine.segment.writer import BuildOptions, SegmentSummary, write_segment

__all__ = ["BuildOptions", "Segment", "SegmentSummary", "write_segment"]
