"""Draws a step as SVG: a row for each worker, and time from left to right."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from monokernel.profiling.timeline import PARTS, Span, Timeline

COLOURS = dict(zip(PARTS, ("#d55e00", "#56b4e9", "#009e73"), strict=True))  # Okabe and Ito's, for colour blindness
WIDTH, MARGIN, LINE = 960, 16, 20
TALLEST_ROW, TALLEST_PANEL = 28, 300
LETTER_WIDTH = 7


def draw(timeline: Timeline, title: str) -> str:
    """The step of median length, and under it its middle layer and whatever follows the last."""
    step = timeline.steps[timeline.typical_step()]
    layered = [span for span in step if span.layer is not None and not span.activity.startswith("draft")]
    middle, layers_end = max(span.layer or 0 for span in layered) // 2, max(span.start for span in layered)
    panels = {
        "One step": step,
        f"Layer {middle}": [span for span in layered if span.layer == middle],
        "After the layers": [span for span in step if span.layer is None and span.end > layers_end],
    }
    row = min(TALLEST_ROW, TALLEST_PANEL / timeline.workers)
    panel_height = 3 * LINE + row * timeline.workers
    size = {"width": f"{WIDTH + 2 * MARGIN}", "height": f"{3 * LINE + len(panels) * panel_height:.0f}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
    SubElement(svg, "rect", size, fill="white")
    _text(svg, title, MARGIN, LINE).set("font-weight", "bold")
    for index, (part, colour) in enumerate(COLOURS.items()):
        x = MARGIN + 180 * index
        SubElement(svg, "rect", x=f"{x}", y=f"{2 * LINE - 10}", width="12", height="12", fill=colour)
        _text(svg, part, x + 16, 2 * LINE)
    for index, (name, spans) in enumerate(panels.items()):
        panel = SubElement(svg, "g", transform=f"translate({MARGIN} {3.5 * LINE + index * panel_height:.0f})")
        _draw_panel(panel, name, spans, row, timeline.workers)
    return tostring(svg, encoding="unicode")


def _draw_panel(panel: Element, name: str, spans: list[Span], row: float, workers: int) -> None:
    origin, top = min(span.start for span in spans), LINE / 3
    length = max(span.end for span in spans) - origin
    scale, outlines, stages = WIDTH / length, defaultdict(list), defaultdict(list)
    _text(panel, f"{name}: {length:,.1f} µs, on {workers} workers", 0, 0)
    for span in spans:
        stages[span.activity, span.layer].append(span)
        for part, start, own in span.pieces():
            x, y, width = (start - origin) * scale, top + span.worker * row, own * scale
            outlines[part].append(f"M{x:.2f} {y:.1f}h{width:.2f}v{row - (row > 4):.1f}h{-width:.2f}z")
    for part, rectangles in outlines.items():
        SubElement(panel, "path", d="".join(rectangles), fill=COLOURS[part])
    longest = [max(own, key=lambda span: span.parts[1] + span.parts[2]) for own in stages.values()]
    labelled_to = 0.0
    for span in sorted(longest, key=lambda span: span.start):
        x, width = (span.start - origin) * scale, LETTER_WIDTH * len(span.activity)
        if x >= labelled_to and (span.end - span.start) * scale > width:
            _text(panel, f"|{span.activity}", x - 2, top + workers * row + 12)
            labelled_to = x + width


def _text(parent: Element, text: str, x: float, y: float) -> Element:
    element = SubElement(parent, "text", x=f"{x:.0f}", y=f"{y:.0f}")
    element.text = text
    return element
