"""Pictures of results. Drawing needs matplotlib: `pip install "jaxplan[plot]"`.

Each function draws on `ax`, or on a new figure if that is None, and returns the axes.
"""

from jaxplan.plot.curves import convergence, learning_curves
from jaxplan.plot.error_rates import error_rate_map
from jaxplan.plot.grids import grid
from jaxplan.plot.regions import policy_regions

__all__ = ["convergence", "error_rate_map", "grid", "learning_curves", "policy_regions"]
