"""The GPU report's file of figures, and the places that show it."""

import json
from pathlib import Path

import pytest

from benchmarks.gpu_record import GpuRecord
from mini_lib.course import recorded_gpu
from mini_lib.course.measurements import MEASUREMENTS, Measurement
from mini_lib.course.recorded_gpu import RECORDED, compare_with_recorded
from scripts import record_gpu

# Its figures are made up. It is here for its format.
VERSION_1 = Path(__file__).with_name("gpu_record_v1.json")


def test_version_1_opens_whole(tmp_path):
    record = GpuRecord.read(VERSION_1)
    assert (record.card, record.versions, record.commit) == ("Made-up card", {"torch": "2.11"}, "0123abc")
    assert record.measurements == {
        "gaps": Measurement("a made-up run", {"Step (ms)": [1.0, 4.0, 2.0], "sum": "float32"})
    }
    record.write(tmp_path / "copy.json")
    assert GpuRecord.read(tmp_path / "copy.json") == record


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"version": 1', '"version": 2', "version 2"), ('"card"', '"cart"', "cart"), ("{", "", "Extra data")],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, old, new, cause):
    (path := tmp_path / "figures.json").write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"figures.json cannot be read.*{cause}"):
        GpuRecord.read(path)


@pytest.mark.parametrize("recorded", [True, False])
def test_the_readers_figures_stand_beside_the_recorded_ones_or_alone(recorded, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(recorded_gpu, "RECORDED", VERSION_1 if recorded else tmp_path / "absent.json")
    monkeypatch.setitem(MEASUREMENTS, "gaps", lambda device: Measurement("my run", {"Step (ms)": [7.0]}))
    compare_with_recorded("gaps", "cpu")
    lines = capsys.readouterr().out.splitlines()
    heading, _, step, *_ = ([cell.strip() for cell in line.split("|")[2:-1]] for line in lines if "|" in line)
    assert heading == ["CPU (here)", "Made-up card (recorded)"][: 1 + recorded]
    assert step == ["7", "2 (1 to 4)"][: 1 + recorded]


def test_keeping_figures_rewrites_only_their_part_of_the_manual_and_needs_them_all(tmp_path):
    (manual := tmp_path / "benchmarks.md").write_bytes(original := record_gpu.BENCHMARKS.read_bytes())
    kept = tmp_path / "kept.json"
    with pytest.raises(ValueError, match="lacks autocast, meter, pipeline, precision, recomputation"):
        record_gpu.keep(VERSION_1, kept, manual)
    assert not kept.exists() and manual.read_bytes() == original

    content = json.loads(VERSION_1.read_bytes())
    content["measurements"] = dict.fromkeys(MEASUREMENTS, content["measurements"]["gaps"])
    (figures := tmp_path / "figures.json").write_text(json.dumps(content))
    record_gpu.keep(figures, kept, manual)
    text = manual.read_text(encoding="utf-8")
    assert GpuRecord.read(kept) == GpuRecord.read(figures) and text.count("2 (1 to 4)") == len(MEASUREMENTS)
    assert record_gpu.PART.split(text) == record_gpu.PART.split(original.decode())


def test_the_manual_shows_the_recorded_figures_and_no_others():
    expected = record_gpu.manual_part(GpuRecord.read(RECORDED)) if RECORDED.exists() else ""
    assert record_gpu.PART.findall(record_gpu.BENCHMARKS.read_text(encoding="utf-8")) == [expected]
