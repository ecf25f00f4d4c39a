"""A run as HTML, for notebooks."""

import html
from pathlib import Path

from distrl.experiments import formatting
from distrl.storage.directory import Curve, Summary

WIDTH, HEIGHT, MARGIN = 520, 160, 56
MOST_POINTS = 500


def as_html(path: Path, summary: Summary, curve: Curve) -> str:
    rows = "".join(
        f'<tr><th style="text-align:left">{label}</th>'
        f'<td style="text-align:left">{html.escape(text)}</td></tr>'
        for label, text in formatting.facts(summary).items()
    )
    title = f"<b>{html.escape(str(path))}</b>: {html.escape(formatting.state(summary))}"
    return f"<div>{title}<table>{rows}</table>{_svg(curve, summary['score_metric'])}</div>"


def _svg(curve: Curve, name: str) -> str:
    if not curve:
        return ""
    scores = [score for _, score in curve]
    low, high, last = min(scores), max(scores), max(1, curve[-1][0])
    top, bottom = 10, HEIGHT - 24
    places = [
        (
            MARGIN + (WIDTH - MARGIN - 6) * steps / last,
            bottom - (bottom - top) * (score - low) / (high - low or 1),
        )
        for steps, score in curve[:: 1 + len(curve) // MOST_POINTS]
    ]
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    labels = [
        (MARGIN - 6, top + 4, formatting.number(high)),
        (MARGIN - 6, bottom + 4, formatting.number(low)),
        (WIDTH - 6, HEIGHT - 6, f"{name} over {last:,} steps"),
    ]
    texts = "".join(f'<text x="{x}" y="{y}">{html.escape(text)}</text>' for x, y, text in labels)
    return (
        f'<svg width="{WIDTH}" height="{HEIGHT}" font-size="12" fill="currentColor" '
        f'text-anchor="end"><path d="M{MARGIN} {top}V{bottom}H{WIDTH}" fill="none" stroke="#999"/>'
        f'<polyline points="{points}" fill="none" stroke="#2a7de1" stroke-width="2"/>'
        f'<circle cx="{places[-1][0]:.1f}" cy="{places[-1][1]:.1f}" r="3" fill="#2a7de1"/>'
        f"{texts}</svg>"
    )
