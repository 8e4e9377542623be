cdef struct Draw:  # all that is random about one image; `DRAW` is the same as a dtype
    double left, top, width, height  # the crop's window; it starts below 0 in the padding
    double order  # of the colour steps, 0 to 3; -1 for no colour
    double brightness, saturation, hue, contrast
    double noise  # its sigma, on a scale of 0 to 1
    double mirror, upend  # the horizontal and the vertical flip, 0 or 1
    double angle, zoom, shift_x, shift_y  # degrees anticlockwise, a factor, and pixels
    double weight  # of the image itself, under mixup
    unsigned long long key  # of its noise
