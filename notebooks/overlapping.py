"""Files that overlap, with the oracle's answer for all of them together."""

from dataclasses import dataclass
from pathlib import Path

from lab.feeds.contract import Contract
from lab.trials.corpus import Corpus
from lab.trials.oracle import Tally, tally_files


@dataclass(frozen=True)
class OverlappingFiles:
    contract: Contract
    paths: list[Path]
    expected: Tally

    @classmethod
    def write(
        cls, folder: Path, files: int, records: int, *, repeated: float = 0.5, accounts: int = 50, seed: int = 0
    ) -> "OverlappingFiles":
        """Each file repeats a share of the one before, so the results are the same in any order."""
        step = records - int(records * repeated)
        corpus = Corpus(step * (files - 1) + records, seed=seed, accounts=accounts)
        parts = (corpus.part(1 + n * step, records).write(folder / str(n)) for n in range(files))
        paths = [part.paths[0].rename(folder / f"{n:03}.csv") for n, part in enumerate(parts)]
        expected = tally_files(corpus.contract(), corpus.write(folder / "each-once").paths)
        return cls(Contract.parse(corpus.contract()), paths, expected)
