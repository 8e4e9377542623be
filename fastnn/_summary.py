"""The table that `summary()` gives."""

from fastnn._updating import Member


def summary_table(members: list[Member]) -> str:
    rows = [("Position", "Layer", "Output size", "Parameters", "FLOPs")]
    total_flops = 0
    for member in members:
        flops = None if member.layer is None else member.layer._flops() * member.place.passes
        total_flops += flops or 0
        rows.append(
            (
                member.place.prefix.rstrip("."),
                type(member.net).__name__ + (" (frozen)" if member.place.frozen else ""),
                str(member.net.outsize()),
                f"{member.n_parameters():,}",
                "?" if flops is None else f"{flops:,}",
            )
        )
    parameters = sum(member.n_parameters() for member in members)
    rows.append(("Total", "", "", f"{parameters:,}", f"{total_flops:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>", widths, strict=True))
    lines = [template.format(*row) for row in rows]
    rule = "-" * len(lines[0])
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]])
