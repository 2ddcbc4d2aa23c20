"""Statistics of a model's gated layers while it runs."""

from ._layer import LayerStats
from ._monitor import monitor
from ._report import Diagnostics
from ._tally import Tally

__all__ = ["Diagnostics", "LayerStats", "Tally", "monitor"]
