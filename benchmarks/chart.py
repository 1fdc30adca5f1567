"""A bar chart as SVG: medians, with a line for the range."""

from statistics import median

LEFT, ROW, WIDTH = 160, 30, 420


def bars(title, samples):
    scale = WIDTH / max(map(max, samples.values()))
    height = ROW * (len(samples) + 1) + 14
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">{title}</text>',
    ]
    for row, (name, values) in enumerate(sorted(samples.items(), key=lambda s: median(s[1])), 1):
        y, colour = ROW * row + 4, "#2a6fbb" if name.startswith("launcher") else "#b5b5b5"
        low, high = LEFT + min(values) * scale, LEFT + max(values) * scale
        width = median(values) * scale
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<path d="M{low:.0f} {y + 10}H{high:.0f}" stroke="#222"/>',
            f'<text x="{high + 6:.0f}" y="{y + 15}">{median(values):.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])
