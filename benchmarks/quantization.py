"""What quantizing loses, beside llama-quantize, on text that the calibration never saw.

    python benchmarks/quantization.py wikitext-2-valid.txt shakespeare.txt --llama llama.cpp/bin

The first text's second half calibrates both sides, and the starts of both texts are scored. Every
file and score is kept, so a run can be stopped, or done in pieces with --only. It needs llama.cpp's
programs, which tools/build-llama-cpp builds, and the `benchmark` extra.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from speed.measuring import CACHE

import lazulite.core as mx
from lazulite.convert import convert
from lazulite.files.text import read_text
from lazulite.train import evaluate_llama

WINDOW, CALIBRATION_WINDOWS = 512, 32
SCORED_WINDOWS = {"wikitext": 12, "other": 4}
PRESETS = ("Q4_K_M", "Q3_K_M")
# The goals: our rise over llama.cpp's, calibrated or not; the rise for a size; an adapter's share.
RATIOS, RISES, KEPT = {True: 0.6, False: 1.0}, {"4.5": 0.04, "3.5": 0.15}, 0.9


class Entry(NamedTuple):
    """A quantized model. Its `format` is a preset in GGUF, or the bits a weight of a folder."""

    size: str
    is_ours: bool
    format: str
    is_calibrated: bool

    def __str__(self) -> str:
        side = "ours" if self.is_ours else "peer"
        return f"{self.size}-{side}-{self.format}{'-calibrated' * self.is_calibrated}"


class Score(NamedTuple):
    rise: float
    divergence: float


def source(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


class Workshop:
    """Makes each file and score that its folder lacks."""

    def __init__(self, folder: Path, programs: Path, threads: int) -> None:
        self.folder, self.programs, self.threads = folder, programs, str(threads)

    def write_texts(self, wikitext: Path, other: Path) -> None:
        whole = read_text(wikitext)
        held_out, seen = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        starts = (i * len(seen) // CALIBRATION_WINDOWS for i in range(CALIBRATION_WINDOWS))
        texts = {
            "calibration": "".join(seen[start : start + 2300] for start in starts),
            "wikitext": held_out[:60_000],
            "other": read_text(other)[:60_000],
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if not (path := self.folder / f"{name}.txt").exists():
                path.write_text(text, "utf-8")
            elif read_text(path) != text:
                raise SystemExit(f"{self.folder} has the results for other texts. Give --cache.")

    def path(self, entry: Entry) -> Path:
        return self.folder / (str(entry) if entry.format in RISES else f"{entry}.gguf")

    def measure(self, entry: Entry) -> None:
        if not self.path(entry).exists():
            (self._make_ours if entry.is_ours else self._make_theirs)(entry)
        for text in SCORED_WINDOWS:
            if self.score(entry, text) is None:
                (self._evaluate if entry.format in RISES else self._perplexity)(entry, text)

    def score(self, entry: Entry, text: str) -> Score | None:
        if not (log := self.folder / f"{entry}.{text}.log").exists():
            return None
        report = log.read_text("utf-8", "replace")
        if entry.format in RISES:
            found = json.loads(report)
            ratio = found["perplexity"] / found["reference_perplexity"]
            return Score(ratio - 1, found["kl_divergence"])
        labels = (r"Mean PPL\(Q\)/PPL\(base\)", r"Mean +KLD")
        ratio, divergence = (float(re.findall(rf"{at} *: *(\S+)", report)[0]) for at in labels)
        return Score(ratio - 1, divergence)

    def cost(self, entry: Entry) -> dict[str, float]:
        path = self.folder / f"{entry}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _run(self, *command: object, record: Entry | None = None) -> str:
        """A program's output. What it cost is kept under the name of `record`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = subprocess.Popen(list(map(str, command)), cwd=self.folder, **pipes)
        output = child.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{command[0]} failed:\n{output[-2000:]}")
        if record is not None:
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            cost = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mb": peak / 1e6}
            (self.folder / f"{record}.json").write_text(json.dumps(cost))
        return output

    def _reading(self, program: str, model: Path, text: str, windows: int, *more: object) -> str:
        flags = ("-f", f"{text}.txt", "-c", WINDOW, "--chunks", windows, "-t", self.threads)
        return self._run(self.programs / program, "-m", model, *flags, *more)

    def _dense(self, size: str) -> Path:
        path = self.folder / f"{size}-dense.gguf"
        return path if path.exists() else convert(source(size), path).path

    def _make_ours(self, entry: Entry) -> None:
        flags = ["--bits-per-weight" if entry.format in RISES else "--quantize", entry.format]
        flags += ["--calibrate", "calibration.txt"] * entry.is_calibrated
        command = (sys.executable, "-m", "lazulite", "convert", source(entry.size))
        self._run(*command, self.path(entry), *flags, "--threads", self.threads, record=entry)

    def _make_theirs(self, entry: Entry) -> None:
        dense, draft = self._dense(entry.size), self.folder / "draft.gguf"
        matrix = self.folder / f"{entry.size}.imatrix.gguf"
        if entry.is_calibrated and not matrix.exists():
            flags = ("--no-ppl", "-o", draft)
            self._reading("llama-imatrix", dense, "calibration", CALIBRATION_WINDOWS, *flags)
            draft.rename(matrix)
        command = [self.programs / "llama-quantize", *["--imatrix", matrix] * entry.is_calibrated]
        self._run(*command, dense, draft, entry.format, self.threads, record=entry)
        draft.rename(self.path(entry))

    def _perplexity(self, entry: Entry, text: str) -> None:
        logits = ("--kl-divergence-base", f"{entry.size}.{text}.logits")
        for name, more in ((f"{entry.size}-dense", ()), (entry, ("--kl-divergence",))):
            if not (log := self.folder / f"{name}.{text}.log").exists():
                model = self.path(entry) if more else self._dense(entry.size)
                windows = SCORED_WINDOWS[text]
                report = self._reading("llama-perplexity", model, text, windows, *logits, *more)
                log.write_text(report, "utf-8")

    def _evaluate(self, entry: Entry, text: str) -> None:
        found = evaluate_llama(
            self.path(entry),
            self.folder / f"{text}.txt",
            reference=source(entry.size),
            max_tokens=WINDOW * SCORED_WINDOWS[text],
            context=WINDOW,
        )
        (self.folder / f"{entry}.{text}.log").write_text(json.dumps(found))


def megabytes(path: Path) -> float:
    files = path.glob("*.safetensors") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files) / 1e6


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def goal(shop: Workshop, entry: Entry) -> str:
    ours, peer = shop.score(entry, "wikitext"), entry._replace(is_ours=False)
    if entry.format in RISES:
        return f"{RISES[entry.format]:.0%}: {verdict(ours.rise <= RISES[entry.format])}"
    if not entry.is_ours or (theirs := shop.score(peer, "wikitext")) is None:
        return ""
    most = RATIOS[entry.is_calibrated]
    fits = megabytes(shop.path(entry)) <= 1.01 * megabytes(shop.path(peer))
    is_met = fits and ours.rise <= most * theirs.rise
    return f"{ours.rise / theirs.rise:.2f} of llama.cpp's rise (goal {most}): {verdict(is_met)}"


def print_table(shop: Workshop, entries: list[Entry]) -> None:
    print(
        "| SmolLM2 | Made by | MB | Rise | KL | Other text's rise | KL | CPU s | Peak MB | Goal |"
    )
    print("|---" * 10 + "|")
    for entry in entries:
        name = f"{entry.size}, {entry.format}{' bits' * (entry.format in RISES)}"
        maker = ("llama-quantize", "llama-quantize, imatrix", "Lazulite", "Lazulite, calibrated")
        cells = [name, maker[2 * entry.is_ours + entry.is_calibrated]]
        scores = [shop.score(entry, text) for text in SCORED_WINDOWS]
        if None in scores:
            cells += [""] * 7 + ["not run"]
        else:
            cost = shop.cost(entry)
            cells += [f"{megabytes(shop.path(entry)):,.0f}"]
            cells += [f"{score.rise:+.1%} | {score.divergence:.3f}" for score in scores]
            cells += [f"{cost[key]:,.0f}" if cost else "" for key in ("cpu_seconds", "peak_mb")]
            cells += [goal(shop, entry)]
        print(f"| {' | '.join(cells)} |")


def draw_chart(shop: Workshop, entries: list[Entry], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((6.4, 4), layout="constrained").subplots()
    ticks = {}
    for is_ours, is_calibrated, label in [
        (False, False, "llama-quantize"),
        (True, False, "Lazulite"),
        (False, True, "llama-quantize with an importance matrix"),
        (True, True, "Lazulite, calibrated"),
    ]:
        points = {
            entry.format: (megabytes(shop.path(entry)), score.divergence)
            for entry in entries
            if (entry.is_ours, entry.is_calibrated) == (is_ours, is_calibrated)
            and entry.format not in RISES
            and (score := shop.score(entry, "wikitext"))
        }
        if points:
            style = {"color": "C0" if is_ours else "C1", "label": label}
            line = "o-" if is_calibrated else "s--"
            axes.plot(*zip(*sorted(points.values()), strict=True), line, **style)
        ticks |= {round(size): name for name, (size, _) in points.items()}
    axes.set_xticks(list(ticks), [f"{size:,}\n{name}" for size, name in ticks.items()])
    axes.set(title="SmolLM2-1.7B-Instruct", xlabel="File size, MB", ylim=0)
    axes.set(ylabel="KL divergence on WikiText-2 (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("wikitext", type=Path, help="WikiText-2's validation split")
    add("other", type=Path, help="an unrelated text")
    add("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--presets", nargs="+", default=PRESETS, help="for the 1.7B model (%(default)s)")
    add("--only", nargs="*", metavar="NAME", help="measure only these, such as 1.7B-ours-Q4_K_M")
    add("--chart", type=Path, help="where to draw it, such as docs/quantization.png")
    add("--threads", type=int, default=2, help="for each side (%(default)s)")
    add("--cache", type=Path, default=CACHE, help="keeps the files and the scores (%(default)s)")
    options = parser.parse_args()

    both = (True, False)
    entries = [Entry("1.7B", o, p, c) for c in both for p in options.presets for o in both]
    entries += [Entry("360M", True, bits, True) for bits in RISES]
    names = [*map(str, entries), "adapter"]
    wanted = names if options.only is None else options.only
    if unknown := set(wanted) - set(names):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(names)}")

    mx.set_num_threads(options.threads)
    cache = options.cache.expanduser().resolve()
    shop = Workshop(cache / "quantization", options.llama.resolve(), options.threads)
    shop.write_texts(options.wikitext, options.other)
    for entry in entries:
        if str(entry) in wanted:
            shop.measure(entry)
    kept = shop.folder / "adapter.json"
    if "adapter" in wanted and not kept.exists():
        import adapter_survival

        kept.write_text(json.dumps(adapter_survival.score(cache, options.threads)))

    print_table(shop, entries)
    share = json.loads(kept.read_text()) if kept.exists() else None
    result = "not run" if share is None else f"{share:.0%}, {verdict(share >= KEPT)}"
    print(f"\nAn adapter's score after the default 4-bit export (goal {KEPT:.0%}): {result}")
    if options.chart:
        draw_chart(shop, entries, options.chart)


if __name__ == "__main__":
    main()
