"""The pipeline as a subject of fault trials, with the cluster's libraries imported once and not in every child."""

from lab.trials.subjects.ours import Ours


class OnServices(Ours):
    preload = ("lab.cluster.postgres", "sqlalchemy.dialects.postgresql", *Ours.preload)  # type: ignore[assignment]
