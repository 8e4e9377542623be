"""Augmentation in plain float64, a step and an image at a time, from the kernel's own draws."""

import numpy as np

ORDERS = ("BSHC", "SBCH", "CHBS", "HSCB")


def to_hsv(rgb):
    red, green, blue = np.moveaxis(rgb, -1, 0)
    value, chroma = rgb.max(-1), np.ptp(rgb, axis=-1)
    safe = np.where(chroma > 0, chroma, 1)
    sixths = np.select(
        [value == red, value == green],
        [(green - blue) / safe, 2 + (blue - red) / safe],
        4 + (red - green) / safe,
    )
    return sixths / 6, chroma, value


def to_rgb(hue, chroma, value):
    k = (np.array([5, 3, 1]) + 6 * hue[..., None]) % 6
    return value[..., None] - chroma[..., None] * np.minimum(k, 4 - k).clip(0, 1)


def recolor(image, draw):
    for step in ORDERS[int(draw["order"])]:
        if step == "B":
            image = image + draw["brightness"]
        elif step == "C":
            mean = image.mean(axis=(0, 1))
            image = mean + draw["contrast"] * (image - mean)
        elif image.shape[2] == 3:
            hue, chroma, value = to_hsv(image)
            if step == "H":
                hue = hue + draw["hue"]
            else:
                chroma = np.minimum(chroma * draw["saturation"], value.clip(0))
            image = to_rgb(hue, chroma, value)
    return image


def sample(image, rows, columns):
    """Bilinear, with 0 outside."""
    result, (height, width) = 0, image.shape[:2]
    for row in (np.floor(rows), np.floor(rows) + 1):
        for column in (np.floor(columns), np.floor(columns) + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            weight = inside * (1 - np.abs(rows - row)) * (1 - np.abs(columns - column))
            result += (
                weight[..., None] * image[row.astype(int) % height, column.astype(int) % width]
            )
    return result


def warp(image, draw):
    middle = (image.shape[1] - 1 + 1j * (image.shape[0] - 1)) / 2
    rows, columns = np.indices(image.shape[:2])
    places = columns + 1j * rows - middle - (draw["shift_x"] + 1j * draw["shift_y"])
    places = middle + places * np.exp(1j * np.radians(draw["angle"])) / draw["zoom"]
    return sample(image, places.imag, places.real)


def crop(image, draw, size, pad):
    top, left, height, width = (int(draw[name]) for name in ("top", "left", "height", "width"))
    padded = np.pad(image, ((pad, pad), (pad, pad), (0, 0)))
    window = padded[top + pad : top + pad + height, left + pad : left + pad + width]
    assert window.shape[:2] == (height, width)
    places = [
        ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        for old, new in zip((height, width), size, strict=True)
    ]
    return sample(window, *np.meshgrid(*places, indexing="ij"))


def render(images, draws, size, pad=0, mean=0, deviation=1):
    """Every step but noise, on (N, H, W, C) images with a scale of 0 to 1."""
    results = []
    for image, draw in zip(images, draws, strict=True):
        image = crop(image, draw, size, pad)
        if draw["order"] >= 0:
            image = recolor(image, draw).clip(0, 1)
        image = (image - mean) / deviation
        results.append(
            warp(image[:: -1 if draw["upend"] else 1, :: -1 if draw["mirror"] else 1], draw)
        )
    own = draws["weight"].reshape(-1, 1, 1, 1)
    return own * np.array(results) + (1 - own) * np.roll(results, 1, axis=0)
