"""Pictures, drawn with matplotlib. Each function returns its `Figure`, to show or to save."""

from fastnn.plot.confusion import confusion_matrix
from fastnn.plot.curves import training_curves
from fastnn.plot.grid import image_grid
from fastnn.plot.scatter import embeddings
from fastnn.plot.weights import filters

__all__ = ["confusion_matrix", "embeddings", "filters", "image_grid", "training_curves"]
