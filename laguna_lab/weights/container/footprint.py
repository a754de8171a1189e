"""What a conversion takes of the network and of the disk.

The disk holds the container's files that have been begun, each at its full size; the shard that is being converted and
the next one; and any tensors that are carried over from earlier shards.
"""

from dataclasses import dataclass, field
from pathlib import Path

from laguna_lab.system.text_files import SIDE_FILES
from laguna_lab.weights.hub.shards import PASSING_SUFFIXES, LastUses, Shards
from .jobs import ConversionJob
from .manifest import Manifest, data_bytes
from .sources import ModelSource


@dataclass(frozen=True)
class Footprint:
    """The sizes of a conversion that do not depend on the precisions. With a manifest, they give its peak on disk."""

    download_bytes: int = 0
    passing_bytes: list[int] = field(default_factory=lambda: [0])  # [stages]: what lies beside the container
    first_stage: dict[str, int] = field(default_factory=dict)  # of each of the container's files; by default, 0
    text_bytes: int = 0  # the tokenizer and the like, which the container gets last

    @classmethod
    def of(cls, jobs: list[ConversionJob], source: ModelSource, work: Path) -> "Footprint":
        """`work` is the folder that the source was opened with. Its small files stay there until the end."""
        shards, sizes = source.shards, source.shards.to_fetch()
        text_bytes = sum(path.stat().st_size for name in SIDE_FILES if (path := source.texts / name).exists())
        small = sum(path.stat().st_size for path in work.iterdir() if path.suffix not in PASSING_SUFFIXES)
        passing = [small + sum(sizes[stage : stage + 2]) for stage in range(shards.stages)]
        for tensor, last in carried_tensors(jobs, shards).items():
            for stage in range(shards.stage_of(tensor), last + 1):
                passing[stage] += tensor.nbytes
        return cls(sum(sizes), passing, {job.file: job.stage for job in reversed(jobs)}, text_bytes)

    def peak_bytes(self, manifest: Manifest, start: int = 0) -> int:
        """From the stage `start` on. A slow download stays below it, since the next shard is then seldom whole."""
        sizes = [(self.first_stage.get(name, 0), data_bytes(each)) for name, each in manifest.entries().items()]
        at_stage = [
            passing + sum(size for first, size in sizes if first <= stage)
            for stage, passing in enumerate(self.passing_bytes)
        ]
        return max([*at_stage[start:], at_stage[-1] + self.text_bytes])


def weights_bytes(manifest: Manifest) -> int:
    return sum(map(data_bytes, manifest.entries().values()))


def carried_tensors(jobs: list[ConversionJob], shards: Shards) -> LastUses:
    tensors = ((tensor, job.stage) for job in jobs for tensor in job.tensors)
    return {tensor: stage for tensor, stage in tensors if shards.stage_of(tensor) < stage}
