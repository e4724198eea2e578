"""Keep a GPU report's figures: copy them into the package for the chapters, and rewrite their part of the manual."""

import argparse
import re
from pathlib import Path

from benchmarks.gpu_record import GpuRecord
from mini_lib.course.recorded_gpu import RECORDED, table

BENCHMARKS = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
# The manual's part lies between two comments.
PART = re.compile(
    r"(?<=<!-- recorded GPU figures -->\n).*?(?=<!-- end of the recorded GPU figures -->)", re.DOTALL
)
TITLES = {
    "pipeline": "Four stages on one GPU",
    "recomputation": "Recomputation",
    "meter": "The memory meter against the allocator",
    "precision": "The speed of each format",
    "autocast": "Each op's dtype under CUDA's autocast",
    "gaps": "Gaps by stage",
}


def manual_part(record: GpuRecord) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    paragraphs = [f"These figures are from one {record.card}, with {versions}, at commit `{record.commit}`."]
    for name, title in TITLES.items():
        if measurement := record.measurements.get(name):
            paragraphs += [f"### {title}", f"Setup: {measurement.setup}.", table({record.card: measurement})]
    return "\n" + "".join(f"{paragraph}\n\n" for paragraph in paragraphs)


def keep(figures: Path, recorded: Path = RECORDED, manual: Path = BENCHMARKS) -> None:
    record = GpuRecord.read(figures)
    if missing := TITLES.keys() - record.measurements.keys():
        raise ValueError(
            f"{figures} lacks {', '.join(sorted(missing))}, so its report failed or ran out of time."
        )
    record.write(recorded)
    manual.write_text(
        PART.sub(lambda _: manual_part(record), manual.read_text(encoding="utf-8")), encoding="utf-8"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.record_gpu", description=__doc__)
    parser.add_argument("figures", type=Path, help="the figures.json in a report's folder")
    try:
        keep(parser.parse_args().figures)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print('Kept. Now run the chapters that show them: make notebooks CHAPTERS="01 02 04 07"')


if __name__ == "__main__":
    main()
