"""The speed benchmark's chart: for each job, qconvert, a synced copy and the peer, on one linear axis."""

SERIES = (
    ("seconds", "qconvert, verified and synced", "#1a7f37"),
    ("copy", "cp and sync", "#8c959f"),
    ("peer", "the usual tool for the job", "#bc4c00"),
)
LEFT, WIDTH, BAR, TOP = 180, 500, 13, 44


def draw(results: list[dict]) -> str:
    longest, pitch = max(result["peer"] for result in results), len(SERIES) * BAR + 14
    parts, x = [], 14
    for _, label, colour in SERIES:
        parts.append(
            f'<rect x="{x}" y="14" width="11" height="11" fill="{colour}"/><text x="{x + 16}" y="24">{label}</text>'
        )
        x += 45 + 7 * len(label)
    for row, result in enumerate(results):
        top = TOP + row * pitch
        parts.append(f'<text x="{LEFT - 10}" y="{top + 24}" text-anchor="end">{result["job"]}</text>')
        for place, (key, _, colour) in enumerate(SERIES):
            length, y = WIDTH * result[key] / longest, top + place * BAR
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>')
            seconds = f"{result[key]:.{int(result[key] < 10)}f} s"
            parts.append(f'<text x="{LEFT + length + 5:.1f}" y="{y + 10}" font-size="11">{seconds}</text>')
    size = f'width="{LEFT + WIDTH + 60}" height="{TOP + len(results) * pitch}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
