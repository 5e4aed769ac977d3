"""The pipeline against the oracle, on drawn histories. LAB_EXAMPLES=200 searches for longer."""

import csv
import hashlib
import os
import re
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, event, example, given, settings
from hypothesis import strategies as st

import lab
from lab import thresholds
from lab.trials.oracle import Oracle
from lab.trials.reconcile import reconcile

SEEDED = settings(
    max_examples=int(os.environ.get("LAB_EXAMPLES", 8)),
    derandomize=True,
    phases=["explicit", "generate"],  # each example takes a store, so shrinking one takes very long
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
DOUBLE = """
[transform]
source = '''
def transform(records):
    return records.map("double", amount=pl.col("amount") * 2)
'''
"""
WHO = {"actor": "test", "reason": "drawn"}


def contract(key='["id"]', id_type="integer", mode="events", max_invalid="0", on_breach="reject", overlap="hold"):
    return f"""
        name = "feed"
        mode = "{mode}"
        key = {key}
        timezone = "Europe/Paris"
        policy = {{ max_invalid = {max_invalid}, on_breach = "{on_breach}", overlap = "{overlap}" }}
        totals = {{ by = ["account"], period = {{ column = "at", every = "month" }}, sum = "amount" }}
        [columns]
        id = {{ type = "{id_type}" }}
        account = {{ type = "text", required = false }}
        amount = {{ type = "decimal", scale = 2 }}
        at = {{ type = "timestamp" }}
    """


def changes(order, **settings):
    """The note says what a row does, and the time which change is the later."""
    rules = 'note = { type = "text", required = false }\n[changes]\ndelete = { column = "note", values = ["x"] }\n'
    return contract(mode="changes", **settings) + rules + 'order = "at"\n' * order


def window(**settings):
    return contract(mode="window", **settings) + '[window]\ncolumn = "at"\n'


def line(number, twist="plain", day=31):
    """Event `number` as a CSV row: as it is, spelt another way, contradicted or broken."""
    cells = {
        "id": number,
        "account": ["A", "B", ""][number % 3],
        "amount": ["1.5", "-1.5", "999999999999999999.9"][number // 3 % 3],
        "at": f"2026-01-{day}T{22 + number % 2}:30:00Z",
        "note": "",
    }
    twists = {
        "plain": {},
        "respelt": {"amount": f" {cells['amount']}0", "at": cells["at"].replace("Z", "+00:00")},
        "quoted": {"account": f'"{cells["account"]}"'},
        "other amount": {"amount": "7"},
        "other account": {"account": "" if cells["account"] else "A"},
        "other note": {"note": "x"},
        "too precise": {"amount": "1.0005"},  # 1.005 might be a thousand and five, which refuses the whole file
        "no such time": {"at": "2026-03-29T02:30:00"},
        "too wide": {"note": "x,y"},
    }
    return ",".join(map(str, (cells | twists[twist]).values()))


TWISTS = ["respelt", "quoted", "other amount", "other account", "other note", "too precise", "no such time", "too wide"]
ROWS = st.builds(line, st.integers(1, 9), st.sampled_from(["plain"] * 14 + TWISTS))
POLICIES = {"max_invalid": st.sampled_from(['"50%"', "0", "1", "99"]), "on_breach": st.sampled_from(["reject", "hold"])}
KEYS = {"key": st.sampled_from(['["id"]', '["at", "id"]']), "id_type": st.sampled_from(["integer", "text"])}
PICK = st.integers(0, 9)


def histories(rows, *more):
    file = st.lists(rows, min_size=1, max_size=6)
    step = st.one_of(
        st.tuples(st.just("deliver"), file),
        st.tuples(st.just("deliver"), st.lists(rows, max_size=3)),
        st.tuples(st.just("supersede"), file, PICK, st.booleans()),
        st.tuples(st.just("submit"), file),
        st.tuples(st.just("reissue"), file, PICK),
        st.tuples(st.sampled_from(["repeat", "resave", "withdraw", "withdraw", "replay", "retry", "purge"]), PICK),
        st.tuples(st.just("release"), PICK, st.sampled_from(["duplicate", "new"])),
        *(st.tuples(st.just(name), file, PICK) for name in more),
    )
    return st.lists(step, min_size=4, max_size=9)


STEPS = histories(ROWS)
DATED_TWISTS = st.sampled_from(["plain"] * 8 + ["other amount", "other note"] * 2 + TWISTS)
DATED_STEPS = histories(st.builds(line, st.integers(1, 5), DATED_TWISTS, st.integers(28, 31)), "insist", "mend")


def doubled(record):
    return record | {"amount": record["amount"] * 2}


class Pair:
    """A store and an oracle that are told the same things, and must always answer alike."""

    def __init__(self, folder, toml):
        self.folder, self.toml = Path(folder), toml
        self.store, self.oracle = lab.Store(self.folder / "store"), Oracle(toml)
        self.contract, self.transform = lab.Contract.parse(toml), None
        self.rows, self.paths, self.past, self.purged = {}, {}, [], False

    def having(self, pick, *statuses):
        batches = self.store.batches("feed").filter(purged=False)
        batches = batches.filter(batches["status"].is_in(statuses)) if statuses else batches
        return batches["batch"][pick % batches.height] if batches.height else None

    def save(self, rows, name=None):
        data = "\n".join(["id,account,amount,at,note", *rows, ""]).encode()
        artifact = hashlib.sha256(data).hexdigest()
        if not (self.folder / artifact).exists():
            (self.folder / artifact).mkdir()
            (self.folder / artifact / (name or f"{artifact}.csv")).write_bytes(data)
        return next((self.folder / artifact).iterdir())

    def settle(self, outcome, expected):
        event(f"a batch is {outcome.status}")
        failed = {check.rule for check in self.store.batch(outcome.batch).checks if check.action in ("hold", "reject")}
        if failed == {"total_row"} and expected.status in ("applied", "duplicate"):  # the oracle makes no such guess
            outcome = self.store.release(outcome.batch, **WHO)
        elif self.purged and outcome.status != expected.status:
            lacks_the_records = failed & {"purged", "returning", "patch"} or expected.status == "held"
            if lacks_the_records:  # which the oracle still has
                raise Stopped
        assert {name: getattr(outcome, name) for name in asdict(expected)} == asdict(expected), outcome.reasons

    def deliver(self, rows, supersedes=None, name=None, queued=False):
        path = self.save(rows, name)
        known = next((batch for batch, theirs in self.paths.items() if theirs == path), None)
        if known and (supersedes or self.store.batches("feed").filter(batch=known)["purged"].item()):
            return
        with self.unless_purge_forbids():
            if queued:
                self.store.submit(self.contract, path, supersedes=supersedes)
                self.store.dispatch()
                (outcome,) = self.store.work()
            else:
                outcome = self.store.ingest(self.contract, path, supersedes=supersedes)
            self.rows[outcome.batch], self.paths[outcome.batch] = rows, path
            self.settle(outcome, self.oracle.deliver(path, self.paths.get(supersedes)))

    @contextmanager
    def unless_purge_forbids(self):
        """A withdrawal that could change a purged batch is refused. The oracle keeps everything, so it stops there."""
        try:
            yield
        except lab.Refused as refusal:
            assert self.purged and " purged" in str(refusal)
            raise Stopped from None

    def supersede(self, rows, pick, queued):
        self.deliver(rows, self.having(pick, "applied", "duplicate", "held", "rejected"), queued=queued)

    def insist(self, rows, _):
        self.deliver(rows)
        self.release(-1, None)

    def mend(self, rows, pick):
        self.supersede(rows, pick, queued=False)
        self.release(-1, None)

    def submit(self, rows):
        self.deliver(rows, queued=True)

    def reissue(self, rows, pick):
        if batch := self.having(pick):
            self.deliver([*self.rows[batch][1:], *rows], name=self.paths[batch].name)

    def repeat(self, pick):
        if batch := self.having(pick):
            self.deliver(self.rows[batch])

    def resave(self, pick):
        if batch := self.having(pick):
            self.deliver([*reversed(self.rows[batch]), ""])

    def withdraw(self, pick):
        if batch := self.having(pick, "applied", "duplicate"):
            with self.unless_purge_forbids():
                self.store.withdraw(batch, **WHO)
            self.oracle.withdraw(self.paths[batch])

    def retry(self, pick):
        if batch := self.having(pick, "held", "rejected"):
            with self.unless_purge_forbids():
                self.settle(self.store.retry(batch, **WHO), self.oracle.deliver(self.paths[batch]))
        return batch

    def release(self, pick, overlap):
        """Retry first, so that the release answers the holds that apply now. A choice of overlap may bring another."""
        batch = self.retry(pick)
        if batch and self.store.batches("feed").filter(batch=batch)["status"].item() == "held":
            with self.unless_purge_forbids():
                outcome = self.store.release(batch, overlap=overlap, **WHO)
                if outcome.status == "held":
                    outcome = self.store.release(batch, overlap=overlap, **WHO)
            self.settle(outcome, self.oracle.release(self.paths[batch], overlap))

    def purge(self, pick):
        """It must change no total, and no later answer."""
        if self.contract.mode != "replace" and (batch := self.having(pick, "applied")):
            self.purged |= bool(self.store.purge("feed", batches=[batch], **WHO).batches)
            assert self.store.batches("feed").filter(batch=batch)["purged"].item()

    def replay(self, limit):
        """In two goes, so that a partial replay is resumed."""
        if self.transform is None and self.having(0, "applied") and not self.purged:
            before = self.oracle.tally()
            self.contract, self.transform = lab.Contract.parse(self.toml + DOUBLE), doubled
            self.store.replay(self.contract, "v2", limit=limit + 1)
            assert self.store.replay(self.contract, "v2").complete
            self.agree(before, version="v1")

    def agree(self, expected, **choice):
        result = reconcile(expected, self.store.records("feed", **choice), self.store.totals("feed", **choice))
        if self.purged:
            assert result.observation["totals"]["expected"] == result.observation["totals"]["found"]
        else:
            assert result.verdict == ("pass" if expected.events else "unknown"), result.observation

    def play(self, steps):
        self.deliver([line(1), line(2)])
        with suppress(Stopped):
            for name, *arguments in steps:
                getattr(self, name)(*arguments)
                self.past.append((self.store.commit, self.oracle.tally(self.transform)))
                self.agree(self.past[-1][1])
        self.store = lab.Store(self.folder / "store")
        assert self.store.check().is_empty()
        if self.contract.mode in ("changes", "window") and not self.purged:
            self.same_as_an_empty_store_would_give()
        if not self.purged:
            for commit, expected in self.past[::2]:
                self.agree(expected, as_of=commit)
            self.receipts_name_their_rows()
            self.problems_account_for_what_was_set_aside()

    def same_as_an_empty_store_would_give(self):
        """Also in SQL; and each record is traced to the outcome that it is counted under."""
        empty, view = lab.Store(self.folder / "empty"), self.store.view("feed")
        lenient = lab.Contract.parse(
            re.sub(r"max_invalid = [^,]+", "max_invalid = 99", self.toml) + DOUBLE * bool(self.transform)
        )
        for part in view.parts:
            made = empty.ingest(lenient, self.paths[part.batch])
            if made.status == "held":
                empty.release(made.batch, **WHO)
            ends = self.store.trace(part.batch, version=view.version.name).records
            assert (
                ends.filter(outcome="replaced")["reason"].str.starts_with("replaced by").sum() == part.counts.replaced
            )
        if view.parts:
            assert empty.receipts("feed").drop("attempt").equals(self.store.receipts("feed").drop("attempt"))
            assert self.store.sql("SELECT count(*) FROM feed").item() == len(self.oracle.events())

    def receipts_name_their_rows(self):
        receipts = self.store.receipts("feed")
        assert receipts.height == len(self.oracle.events())
        for receipt in receipts.iter_rows(named=True):
            cells = list(csv.reader(self.paths[receipt["batch"]].read_text().splitlines()))
            assert not self.contract.key or cells[receipt["line"] - 1][0] == str(receipt["id"])

    def problems_account_for_what_was_set_aside(self):
        for batch in self.store.batches("feed").filter(status="applied").iter_rows(named=True):
            named = self.store.problems(batch["batch"])["record"].drop_nulls().n_unique()
            assert named == batch["invalid"] + batch["conflicts"]


class Stopped(Exception):
    pass


@pytest.fixture(autouse=True, params=["usual", "tiny"])
def sizes(request):
    """With tiny thresholds, these few records take the paths of a file of millions."""
    with thresholds.tiny() if request.param == "tiny" else nullcontext():
        yield


def play(toml, steps):
    with TemporaryDirectory() as folder:
        Pair(folder, toml).play(steps)


@SEEDED
@given(st.builds(contract, **KEYS, **POLICIES), STEPS)
@example(
    contract(max_invalid="1"),
    [("deliver", [line(1, "other amount"), line(2), line(3)]), ("replay", 0), ("withdraw", 0)],
)
@example(
    contract(),
    [
        ("deliver", [line(1, "other account"), line(2, "respelt"), line(3)]),
        ("supersede", [line(1, "too precise"), line(4)], 0, False),
        ("supersede", [line(1, "other amount"), line(4)], 0, True),
        ("repeat", 0),
    ],
)
def test_a_keyed_feed_agrees_with_the_oracle_after_every_step(toml, steps):
    play(toml, steps)


@SEEDED
@given(st.builds(contract, st.just("[]"), overlap=st.sampled_from(["hold", "duplicate", "new"]), **POLICIES), STEPS)
@example(contract("[]"), [("deliver", [line(1), line(1)]), ("release", 0, "duplicate"), ("withdraw", 0)])
def test_a_keyless_feed_agrees_with_the_oracle_after_every_step(toml, steps):
    play(toml, steps)


@SEEDED
@given(st.builds(contract, st.sampled_from(['["id"]', "[]"]), mode=st.just("replace")), STEPS)
def test_a_replacement_feed_agrees_with_the_oracle_after_every_step(toml, steps):
    play(toml, steps)


@SEEDED
@given(st.builds(changes, st.booleans(), id_type=KEYS["id_type"], **POLICIES), DATED_STEPS)
@example(
    changes(False),
    [
        ("deliver", [line(1, "other amount")]),
        ("deliver", [line(3)]),
        ("supersede", [line(2), line(1)], 2, False),
        ("deliver", [line(2, "other amount")]),
        ("withdraw", 0),
    ],
)
def test_a_feed_of_changes_agrees_with_the_oracle_after_every_step(toml, steps):
    play(toml, steps)


@SEEDED
@given(st.builds(window, key=st.sampled_from(['["id"]', "[]"]), **POLICIES), DATED_STEPS)
def test_a_feed_of_windows_agrees_with_the_oracle_after_every_step(toml, steps):
    play(toml, steps)


@SEEDED
@given(st.builds(contract, **KEYS), st.lists(st.tuples(st.integers(1, 30), st.integers(0, 4)), min_size=5, max_size=40))
def test_no_result_depends_on_how_deliveries_were_split_or_ordered(toml, placed):
    whole = Oracle(toml)
    whole.release("\n".join(["id,account,amount,at,note", *map(line, sorted({n for n, _ in placed}))]).encode())
    with TemporaryDirectory() as folder:
        pair = Pair(folder, toml)
        for file in dict.fromkeys(file for _, file in placed):
            path = pair.save([line(number) for number, place in placed if place == file])
            if (outcome := pair.store.ingest(pair.contract, path)).status == "held":  # it may seem to end in its total
                pair.store.release(outcome.batch, **WHO)
        pair.agree(whole.tally())
