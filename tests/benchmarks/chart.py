"""An SVG bar chart of the benchmark times."""

COLORS = {"mrflow": "#23876a", "pyspark": "#d9782d", "bag": "#8a63c7", "loop": "#8793a3", "duckdb": "#c9b037"}
DISPLAY_NAMES = {
    "mrflow": "mrflow",
    "pyspark": "PySpark RDD",
    "bag": "dask.bag",
    "loop": "plain loop",
    "duckdb": "DuckDB (SQL)",
}
LEFT_MARGIN, PLOT_WIDTH, BAR_HEIGHT = 140, 560, 11


def render_chart(results):
    """Return the SVG text for `results`, which maps row name to engine to (seconds, peak RSS)."""
    max_seconds = max(seconds for row in results.values() for seconds, _ in row.values())
    shapes, y = [], 36
    for index, engine in enumerate(dict.fromkeys(engine for row in results.values() for engine in row)):
        x = LEFT_MARGIN + 115 * index
        shapes.append(f'<rect x="{x}" y="10" width="10" height="10" fill="{COLORS[engine]}"/>')
        shapes.append(f'<text x="{x + 15}" y="19">{DISPLAY_NAMES[engine]}</text>')
    for row, row_results in results.items():
        shapes.append(f'<text x="{LEFT_MARGIN - 8}" y="{y + 10}" text-anchor="end">{row.replace("_", " ")}</text>')
        for engine, (seconds, _) in row_results.items():
            width = PLOT_WIDTH * seconds / max_seconds
            bar_size = f'width="{width:.1f}" height="{BAR_HEIGHT - 1}"'
            shapes.append(f'<rect x="{LEFT_MARGIN}" y="{y}" {bar_size} fill="{COLORS[engine]}"/>')
            shapes.append(f'<text x="{LEFT_MARGIN + width + 4:.1f}" y="{y + 9}" font-size="10">{seconds:.1f} s</text>')
            y += BAR_HEIGHT
        y += BAR_HEIGHT
    size = f'width="{LEFT_MARGIN + PLOT_WIDTH + 60}" height="{y}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start_tag, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
