"""The matplotlib primitives that all figures share."""

from einops import rearrange
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor


class ShowableFigure(Figure):
    def show(self, warn: bool = True) -> None:
        """Register the figure with pyplot, which shows it in a window or a notebook."""
        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()


def draw_image(axes: Axes, pixels: Tensor) -> None:
    """Draw (channels, height, width) `pixels` from 0 to 1. Any channel count but 3 is averaged to grey."""
    pixels = pixels.float().nan_to_num().clamp(0, 1).cpu()
    rgb = pixels if len(pixels) == 3 else pixels.mean(dim=0).expand(3, -1, -1)
    axes.imshow(rearrange(rgb, "c h w -> h w c").numpy())
