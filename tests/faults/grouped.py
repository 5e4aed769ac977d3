"""The real pipeline, which is given each delivery as three files, and takes them as one group."""

from lab.trials.subjects.ours import OursTiny


class Grouped(OursTiny):
    def deliver(self, file):
        header, *lines = file.read_bytes().splitlines(keepends=True)
        files = [self.place.parent / "tmp" / f"{number}.csv" for number in range(3)]
        for number, each in enumerate(files):
            each.write_bytes(b"".join([header, *lines[number::3]]))
        return "refused" if any(each.refused for each in self.store.ingest_all(self.terms.first, files)) else "applied"
