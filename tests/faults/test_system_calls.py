"""What the bench sees of programs that know nothing of it."""

import errno
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lab.trials.faults import adapter, campaign, runner, syscalls, timeline
from lab.trials.faults.checks import judge
from lab.trials.faults.schedule import parse
from lab.trials.faults.trial import Order, Trial
from lab.trials.faults.worker_pool import WorkerPool

pytestmark = pytest.mark.usefixtures("watching")

HEADERS = {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}
PRELUDE = """
import mmap, os, sys, threading
folder, rows = os.open(sys.argv[1], os.O_RDONLY), open(sys.argv[2], "rb").read().partition(b"\\n")[2]
def create(flags=0):
    file = os.open("all", os.O_RDWR | os.O_CREAT | os.O_APPEND | flags, dir_fd=folder)
    os.fsync(folder)
    return file
def mapped():
    os.ftruncate(file := create(), len(rows))
    (memory := mmap.mmap(file, len(rows))).write(rows)
    return memory
"""


def python(code):
    return [sys.executable, "-S", "-c", PRELUDE + code]


def shell(script):
    return ["sh", "-c", script]


def run(subject, text):
    (history,) = campaign.run(subject, [parse(text)], map=map)
    return history


def test_the_numbers_are_those_of_the_kernels_headers():
    header = Path("/usr/include", HEADERS[platform.machine()])
    if not header.exists():
        pytest.skip("the kernel's headers are not installed")
    known = {name: int(number) for name, number in re.findall(r"__NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())}
    assert syscalls.numbers(platform.machine()) == {name: known[name] for name in syscalls.CALLS if name in known}


def test_each_call_of_a_shell_and_its_children_is_a_point(command):
    subject = command(shell('cd "$0"; echo > new; sync new; mv new old; mkdir sub; rm old; echo > "$TMPDIR/other"'))
    _, proceedings = runner.perform(subject, parse("deliver a"))
    runner.dismiss(subject)
    steps = [f"{point.step} {point.name}".strip() for point in proceedings.courses[0].points]
    assert steps == [
        *("start", "create new", "write new", "fsync new", "rename old", "mkdir sub", "unlink old", "acknowledgement")
    ]


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("os.write(create(), rows)", "fail"),
        ("os.write(file := create(), rows); os.fdatasync(file)", "pass"),
        ("os.fsync(file := create()); os.write(file, rows)", "fail"),
        ("os.write(create(os.O_DSYNC), rows)", "pass"),
        ("os.write(create(), rows); os.sync()", "pass"),
        ("os.write(file := create(), rows); threading.Thread(target=os.fsync, args=[file]).start()", "pass"),
        ("mapped()", "fail"),
        ("mapped().flush()", "pass"),
    ],
)
def test_only_what_was_synced_outlasts_an_outage(command, code, verdict):
    assert judge(run(command(python(code), ["power"]), "deliver a; deliver c power@0")).verdict == verdict


def test_the_subject_gets_the_disks_error(command):
    history = run(command(python("os.write(create(), rows)")), "deliver a full@3")
    assert [entry.text for entry in history.entries if entry.kind in ("fault", "error")] == [
        "before write all",
        f"ChildProcessError: exit status 1: OSError: [Errno 28] {os.strerror(errno.ENOSPC)}",
    ]


def test_io_uring_is_said_not_to_exist(command):
    code = "import ctypes; ctypes.CDLL(None, use_errno=True).syscall(425, 0, 0); sys.exit(ctypes.get_errno())"
    assert f"exit status {errno.ENOSYS}" in judge(run(command(python(code)), "deliver a")).why


def test_a_kill_takes_even_a_process_that_left_the_group(command, tmp_path):
    script = f"setsid sh -c 'echo $$ > {tmp_path}/pid; touch $0/mark; sleep 600' $0 & wait"
    history = run(command(shell(script)), "deliver a kill@1")
    assert list(timeline.lines(history))[:2] == [
        f"{'deliver a':<20} KILL before create mark",
        f"{'deliver a':<20} dies of SIGKILL",
    ]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_lock_that_a_kill_leaves_behind_is_a_failure_and_no_hang(command):
    script = 'until mkdir "$0/lock"; do sleep 0.05; done; tail -n +2 "$1" > "$0/all"; rmdir "$0/lock"'
    history = run(command(shell(script), ["kill"], patience=0.3), "deliver a kill@2; deliver a")
    assert judge(history).why == "recovers: `deliver a` failed: no answer after waiting for 0.3 s"


def test_events_kept_outside_the_place_leave_an_outage_undecided(command, tmp_path):
    shown = ["sh", "-c", f"cat {tmp_path}/reading.json"]
    (tmp_path / "reading.json").write_text('{"versions": {"v1": {"events": [[1, "A", 1]]}}}')
    assert judge(run(command(["true"], ["power"], read=shown), "deliver a power@ack")).verdict == "unknown"


def test_a_log_in_the_place_does_not_hide_that_the_events_are_outside_it(command, tmp_path):
    load = shell(f'tail -n +2 "$1" > {tmp_path}/all; echo loaded > "$0/log"')
    subject = Path(command(load, ["power"]))
    subject.write_text(subject.read_text().replace('"{place}"]', f'"{tmp_path}"]'))
    assert "outside its place" in judge(run(str(subject), "deliver a; deliver c power@0")).why


def test_a_log_outside_the_place_leaves_an_outage_decided(command, tmp_path):
    load = shell(f'tail -n +2 "$1" > "$0/all"; sync; echo loaded > {tmp_path}/log')
    assert judge(run(command(load, ["power"]), "deliver a; deliver c power@0")).verdict == "pass"


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_is_left_by_a_caller_that_never_dismisses_its_subject(command, tmp_path, ending):
    subject, folder = command(["true"], prepare=["touch", "{place}/made"]), tmp_path / "trials"
    folder.mkdir()
    script = "import os; from lab.trials.faults import runner, schedule; "
    script += f"runner.perform({subject!r}, schedule.parse('read')); print(len(os.listdir({str(folder)!r}))); {ending}"
    environment = os.environ | {"LAB_TRIALS_DIR": str(folder)}
    # The runner has the same output, so this waits for it too.
    done = subprocess.run([sys.executable, "-uWerror", "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr, list(folder.iterdir())) == ("1\n", "", [])


def test_where_calls_cannot_be_watched_a_trial_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    pool = WorkerPool(adapter.resolve("sqlite"), tmp_path)
    order = Order(parse("deliver a kill@3"), {}, {}, ".csv", {})
    try:
        (entry,) = Trial(order, adapter.Description((), frozenset(), ()), pool, tmp_path).run().entries
    finally:
        pool.close()
    assert (entry.kind, "it needs 64-bit Linux on x86-64 or Arm" in entry.text) == ("blind", True)
