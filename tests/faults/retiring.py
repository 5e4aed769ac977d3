"""The real pipeline, with the trial's feed declared in a mode that retires records."""

from lab.trials.subjects.ours import Ours, terms_of


class Changes(Ours):
    toml = 'mode = "changes"\n'

    def __init__(self, place):
        super().__init__(place)
        self.terms = terms_of(self.toml + self.terms.text)

    def deliver(self, file):
        return "refused" if self.store.ingest(self.terms.first, file).refused else "applied"


class Window(Changes):
    toml = 'mode = "window"\nwindow.column = "effective_at"\n'
