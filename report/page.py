"""The report as one HTML page with no scripts and nothing to fetch."""

from collections.abc import Sequence
from importlib.resources import files
from math import prod
from pathlib import Path

import jinja2

from layoutc.errors import LayoutcError, printable
from layoutc.report import charts, text
from layoutc.report.machine import CASES
from layoutc.report.overview import Overview, overviews
from layoutc.report.perfstat import PerfStat
from layoutc.report.summary import Summary
from layoutc.report.workload import Workload
from layoutc.words import count_text, size_text


def write_page(path: Path, by_device: Sequence[Sequence[Summary]], counters: PerfStat | None = None) -> None:
    page = render([report for each in by_device for report in each], counters, overviews(by_device))
    try:
        if path.is_file():
            with path.open("rb") as existing:
                if existing.read(4) == b"GGUF":
                    raise LayoutcError(f"{path}: that is a model. Give --html a name of its own, such as report.html.")
        path.write_text(page, "utf-8")
    except OSError as error:
        raise LayoutcError(f"{path}: cannot write the page: {error.strerror}. Give --html another path.") from None


def render(reports: Sequence[Summary], counters: PerfStat | None = None, tables: Sequence[Overview] = ()) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        reports=reports, counters=counters, overviews=tables, text=text, charts=charts, cases=CASES, **_HELPERS
    )


def _shown(value: object) -> object:
    """Only the template's own macros yield markup; everything else is text that may come from a file."""
    return printable(value) if type(value) is str else value


def _type_rows(report: Summary) -> list[tuple[str, ...]]:
    traffic = report.traffic.items()
    rows: text.Rows = [(name, size_text(each.bytes), count_text(each.multiply_adds)) for name, each in traffic]
    rows.insert(0, ("type", "read per token", "multiply-adds per token"))
    return text.without_decode(rows, [report.setup.workload], "read per token")


def _tensor_rows(workload: Workload) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("tensor", "type", "use", "layout", "shape", "size", "read", "multiply-adds")]
    for tensor, kind in zip(workload.header.tensors, workload.kinds, strict=True):
        rows.append(
            (
                tensor.name,
                kind.type,
                kind.use.value,
                kind.layout.name if kind.layout else "plain",
                " x ".join(map(str, tensor.shape)),
                size_text(tensor.size),
                size_text(tensor.size * kind.read()),
                count_text(prod(tensor.shape) * kind.multiplied),
            )
        )
    return text.without_decode(rows, [workload], "read")


def _tick(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else f"{value:g}"


_HELPERS = {"type_rows": _type_rows, "tensor_rows": _tensor_rows, "tick": _tick}
