"""The file of figures that the GPU report writes, and that `scripts/record_gpu.py` checks and keeps."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from mini_lib.course.measurements import Measurement
from mini_lib.files import replacing

FORMAT_VERSION = 1


@dataclass
class GpuRecord:
    """All that one run of the GPU report has measured."""

    card: str
    versions: dict[str, str]  # of Python, torch, CUDA and cuDNN
    commit: str  # of the source that was measured
    measurements: dict[str, Measurement]  # under their names in `MEASUREMENTS`

    def write(self, path: Path) -> None:
        measurements = {name: measurement._asdict() for name, measurement in self.measurements.items()}
        content = {"version": FORMAT_VERSION, **asdict(self), "measurements": measurements}
        with replacing(path) as file:
            file.write(f"{json.dumps(content, indent=1, allow_nan=False)}\n".encode())

    @classmethod
    def read(cls, path: Path) -> "GpuRecord":
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("version")
            if version != FORMAT_VERSION:
                raise ValueError(f"it has version {version!r}, and this mini_lib reads {FORMAT_VERSION}")
            measurements = {name: Measurement(**fields) for name, fields in content["measurements"].items()}
            return cls(**content | {"measurements": measurements})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read as the GPU report's file of figures: {error}") from error
