"""Rewrites the table and the plot of docs/figures/performance.md from one run's JSON lines."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

PAGE = Path(__file__).parents[1] / "docs/figures/performance.md"
MEASURED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- /measured -->)", re.DOTALL)
SAME_WORK = ("part", "tokens", "layers", "dense_layers", "also")
COLUMNS = ("Work", "Tokens", "nybble, ms", "Floor, ms", "Of floor", "Peer, ms", "Speed-up", "Also")
STEPS = {"decode": "Decode", "prefill": "Prefill", "train": "LoRA step", "rl": "GRPO step"}

Row = dict[str, Any]


@dataclass
class Line:
    """One line of the table. Times are in milliseconds."""

    work: str
    tokens: int
    time: float
    floor: float
    peer: tuple[float, str] | None = None
    remark: str = ""

    def cells(self, previous: "Line | None") -> list[str]:
        peer = ["", ""]
        if self.peer:
            time, name = self.peer
            peer = [f"{figure(time)} {name.split()[0]}", f"{time / self.time:.2f}×"]  # noqa: RUF001
        return [
            "" if previous and previous.work == self.work else self.work,
            f"{self.tokens:,}",
            figure(self.time),
            figure(self.floor),
            f"{self.floor / self.time:.0%}",
            *peer,
            self.remark,
        ]


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def on_cpu(row: Row) -> bool:
    return str(row["device"]).startswith("cpu")


def best_peer(row: Row, peers: list[Row], field: str) -> Row | None:
    rivals = [
        peer
        for peer in peers
        if field in peer and all(peer.get(key) == row.get(key) for key in SAME_WORK)
    ]
    return None if on_cpu(row) else min(rivals, key=lambda peer: peer[field], default=None)


def expert_lines(row: Row, peers: list[Row]) -> Iterator[Line]:
    def line(work: str, field: str, floor: str = "floor_us") -> Line:
        peer = best_peer(row, peers, field)
        return Line(
            f"{'CPU experts' if on_cpu(row) else 'Experts'}{work}",
            row["tokens"],
            row[field] / 1e3,
            row[floor] / 1e3,
            (peer[field] / 1e3, peer["peer"]) if peer else None,
            "" if field == "forward_us" else f"{row[field] / row['forward_us']:.2f} of forward",
        )

    forward = line("", "forward_us")
    peer = best_peer(row, peers, "forward_us")
    if peer and peer.get("gathering_us", 0) > peer["forward_us"]:
        forward.remark = f"peer {figure(peer['gathering_us'] / 1e3)} if it gathers rows"
    yield forward
    if row["tokens"] >= 256:
        yield line(", input gradient", "backward_us")
    if row["tokens"] >= 16 and "rank" in row:
        yield line(f" with rank {row['rank']}", "adapted_us", "adapted_floor_us")


def attention_lines(row: Row) -> Iterator[Line]:
    for work, way, floor in [
        ("Key selection", "select", "select_floor_us"),
        ("Sparse attention", "forward", "floor_us"),
        ("Its gradient", "backward", "backward_floor_us"),
    ]:
        rate = f"{row[f'{way}_tflops']:.0f} TFLOP/s" if f"{way}_tflops" in row else ""
        yield Line(work, row["tokens"], row[f"{way}_us"] / 1e3, row[floor] / 1e3, remark=rate)


def step_line(row: Row, peers: list[Row]) -> Line:
    work = (
        f"{STEPS[row['part']]}, {row['dense_layers']}+{row['layers'] - row['dense_layers']} layers"
    )
    work += f", rank {row['rank']}" if row["rank"] else ""
    work += f", NVFP4 {row['also'].replace(',', ' and ')}" if row["also"] else ""
    line = Line(work, row["tokens"], row["step_ms"], row["floor_ms"])
    peer = best_peer(row, peers, "step_ms")
    if peer:
        line.peer = peer["step_ms"], peer["peer"]
    if row["part"] in ("prefill", "train"):
        line.remark = f"{row['peak_gb']:.1f} GB" + (f"; peer {peer['peak_gb']:.1f}" if peer else "")
    return line


def table(ours: list[Row], peers: list[Row]) -> Iterator[str]:
    lines: list[Line] = []
    for row in ours:
        if row["part"] == "experts":
            lines += expert_lines(row, peers)
        elif row["part"] == "attention":
            lines += attention_lines(row)
        elif row["part"] in STEPS:
            lines.append(step_line(row, peers))
    works = [line.work for line in lines]
    lines.sort(key=lambda line: works.index(line.work))

    yield f"| {' | '.join(COLUMNS)} |"
    yield "|---|--:|--:|--:|--:|---|--:|---|"
    for previous, line in zip([None, *lines], lines, strict=False):
        yield f"| {' | '.join(line.cells(previous))} |"


def conditions(ours: list[Row], peers: list[Row]) -> Iterator[str]:
    for row in {row["device"]: row for row in ours}.values():
        yield (
            f"- {row['device']}: reads {row['read_gb_per_s']:,.0f} GB/s, and multiplies at "
            f"{figure(row['bf16_tflops'])} TFLOP/s ({row['bf16_source']})."
        )
    if peers:
        yield f"- Peers: {'; '.join(dict.fromkeys(peer['peer'] for peer in peers))}."


def plot(ours: list[Row], peers: list[Row], file: Path) -> None:
    rows = [row for row in ours if row["part"] == "experts" and not on_cpu(row)]
    floors = {row["tokens"]: row["floor_us"] for row in rows}
    curves = {"nybble": (rows, "forward_us"), "nybble, input gradient": (rows, "backward_us")}
    for peer in peers:
        if peer["part"] == "experts" and peer["tokens"] in floors:
            curves.setdefault(peer["peer"], ([], "forward_us"))[0].append(peer)

    drawing = Figure(figsize=(7, 3.8), layout="constrained")
    axes = drawing.subplots()
    for name, (points, field) in curves.items():
        shares = [floors[point["tokens"]] / point[field] for point in points]
        style = "o-" if field == "forward_us" else "o--"
        axes.plot([point["tokens"] for point in points], shares, style, label=name, markersize=4)
    axes.set(xscale="log", xlabel="Tokens", ylim=(0, 1.05), ylabel="Share of the floor's speed")
    axes.set_title("The routed experts of one GLM-5.2 layer")
    axes.set_xticks(list(floors), [f"{tokens:,}" for tokens in floors])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    drawing.legend(loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nybble"}):
        drawing.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="from nybble bench and the peers")
    parser.add_argument("--page", type=Path, default=PAGE, help="the plot goes beside it")
    arguments = parser.parse_args()

    rows = [json.loads(line) for file in arguments.files for line in file.read_text().splitlines()]
    ours = [row for row in rows if "peer" not in row]
    peers = [row for row in rows if "peer" in row]
    if wrong := [f"{row['part']} at {row['tokens']} tokens" for row in ours if not row["correct"]]:
        raise SystemExit(f"these failed their checks: {', '.join(wrong)}")
    if not any(row["part"] == "experts" and not on_cpu(row) for row in ours):
        raise SystemExit("the plot needs the lines of `nybble bench experts --json` on a GPU")
    page = arguments.page.read_text()
    if not MEASURED.search(page):
        raise SystemExit(f"{arguments.page} has no <!-- measured --> section")

    text = "\n".join([*conditions(ours, peers), "", *table(ours, peers), ""])
    plot(ours, peers, arguments.page.with_suffix(".svg"))
    arguments.page.write_text(MEASURED.sub(lambda _: text, page))


if __name__ == "__main__":
    main()
