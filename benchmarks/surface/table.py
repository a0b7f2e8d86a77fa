"""Measured rows as a CSV file, and as the tables of docs/benchmarks/surface.md."""

import csv
import statistics

from benchmarks.harness import duration

LABELS = "jax", "dtype", "solver", "size", "rival", "ok"
NUMBERS = "plain", "jit", "batch", "gradient", "peer", "error", "peer_error", "first", "memory"
CALLS = "plain", "jit", "batch"


def load(path):
    """Rows by (jax, dtype, solver, size). A later row replaces an earlier one."""
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = [
            {key: row[key] for key in LABELS}
            | {key: float(row[key]) for key in NUMBERS if row[key]}
            for row in csv.DictReader(file)
        ]
    return {key_of(row): row for row in rows}


def key_of(row):
    return tuple(row[label] for label in LABELS[:4])


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, LABELS + NUMBERS, lineterminator="\n")
        writer.writeheader()
        for _, row in sorted(rows.items()):
            writer.writerow(row | {key: f"{row[key]:.4g}" for key in NUMBERS if key in row})


def _ratio(row, top, bottom):
    return row[top] / row[bottom] if top in row and bottom in row else None


def _cell(ratio, is_short=lambda ratio: ratio < 1):
    if ratio is None:
        return ""
    text = f"{ratio:.2g}" if ratio < 1 else f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}"
    return f"**{text}**" if is_short(ratio) else text


def _print(head, lines):
    print(f"\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for cells in lines:
        print(f"| {' | '.join(cells)} |")


def _summary(setting, rows):
    rows = [row for key, row in rows.items() if key[:2] == setting and row["size"] != "tenfold"]
    cells = [", ".join(setting)]
    for call in CALLS:
        # A rival in brackets does only a related job.
        ratios = [_ratio(row, "peer", call) for row in rows if not row["rival"].startswith("(")]
        ratios = [ratio for ratio in ratios if ratio is not None]
        losses = f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
        cells.append(f"{statistics.geometric_mean(ratios):.1f}× ({losses})" if ratios else "")
    gradients = [ratio for row in rows if (ratio := _ratio(row, "gradient", "jit"))]
    slow_starts = sum(row["first"] > 10 for row in rows)
    slow_gradients = sum(ratio > 3 for ratio in gradients)
    return [*cells, f"{slow_gradients} of {len(gradients)}", f"{slow_starts} of {len(rows)}"]


def _details(key, rows, others):
    row, tenfold = rows[key], rows.get((*key[:3], "tenfold"), {})
    errors = ", ".join(f"{row[name]:.3g}" for name in ("error", "peer_error") if name in row)
    growth = ""
    if row["size"] == "large" and "plain" in tenfold and "plain" in row:
        growth = f"{tenfold['plain'] / row['plain']:.0f}×, {tenfold['memory']:.0f} MB"
    return [
        f"`{row['solver']}`",
        row["size"],
        duration(row["jit"]) if "jit" in row else "",
        *(_cell(_ratio(row, "peer", call)) for call in CALLS),
        *(_cell(_ratio(rows.get(other + key[2:], {}), "peer", "jit")) for other in others),
        row["rival"],
        errors + ("" if row["ok"] == "True" else " (not ok)"),
        _cell(_ratio(row, "gradient", "jit"), lambda ratio: ratio > 3),
        f"{row['first']:.1f} s",
        f"{row['memory']:.0f}",
        growth,
    ]


def print_tables(rows):
    """A line for each setting; then the first in full, the worst ratio under `jit` first.

    The last column is omitted if no row was measured at the tenfold size.
    """
    main, *others = settings = sorted({key[:2] for key in rows})
    head = ["JAX, precision", *(f"{call} (slower in)" for call in CALLS)]
    _print([*head, "Gradient over 3×", "First over 10 s"], [_summary(s, rows) for s in settings])
    keys = [key for key in rows if key[:2] == main and key[3] != "tenfold"]
    keys.sort(key=lambda key: _ratio(rows[key], "peer", "jit") or float("inf"))
    head = ["Solver", "Size", "jit", *(f"× {call}" for call in CALLS)]
    head += [f"× jit, {version}, {dtype}" for version, dtype in others]
    head += ["Peer", "Error, peer's", "Gradient", "First", "MB", "Tenfold"]
    lines = [_details(key, rows, others) for key in keys]
    column_count = len(head) if any(cells[-1] for cells in lines) else len(head) - 1
    _print(head[:column_count], [cells[:column_count] for cells in lines])
