import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lab.errors import LabError
from lab.trials.faults import adapter, campaign, timeline
from lab.trials.faults.checks import judge
from lab.trials.faults.plans import Plan, families_of
from lab.trials.faults.relay import opening
from lab.trials.faults.schedule import Supply, parse

pytestmark = pytest.mark.usefixtures("watching")

PROMISES = ["repeat", "order", "kill", "power", "disk", "reader", "pause", "race", "network", "server"]
SMALL = Supply(size=3)


@pytest.fixture
def served(tmp_path):
    def subject(kind, servers=("",), **more):
        def words(command, server):
            program = [sys.executable, "-S", str(Path(__file__).with_name("small_server.py"))]
            return [*program, kind, command, "{place}", f"{{{adapter.port_name(server)}}}"]

        settings = {"promises": PROMISES, "deliver": [*words("load", servers[-1]), "{file}"]}
        settings |= {"read": words("show", servers[-1])}
        settings |= {f"server{name and '.'}{name}.start": words("serve", name) for name in servers}
        path = tmp_path / f"{kind}.toml"
        path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in (settings | more).items()))
        return str(path)

    return subject


def histories(subject, *texts):
    return list(campaign.run(subject, [parse(text, supply=SMALL) for text in texts], map=map))


MISTAKES = {
    "blind-retry": ("deliver a lose-answer@r2", "network", "events"),
    "no-lock": ("deliver a delay@r2", "network", "events"),
    "reload": ("deliver a; deliver c watch@r3", "reader", "kept"),
    "unsynced": ("deliver a; deliver c power@0", "power", "kept"),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_is_convicted_by_a_schedule_that_its_control_passes(served, kind):
    schedule, family, check = MISTAKES[kind]
    (wrong,), (sound,) = histories(served(kind), schedule), histories(served("sound"), schedule.replace("r3", "r2"))
    assert (judge(wrong).breaks_promise, judge(wrong).families, judge(wrong).symptom[0]) == (True, [family], check)
    assert judge(sound).verdict == "pass"


def test_a_lost_request_is_not_carried_out_and_a_lost_answer_is_no_late_request(served):
    (lost,) = histories(served("blind-retry"), "deliver a lose-request@r2")
    (unanswered,) = histories(served("no-lock"), "deliver a lose-answer@r2")
    assert [judge(lost).verdict, judge(unanswered).verdict] == ["pass", "pass"]


def test_a_rival_that_waits_for_a_servers_lock_is_recognised(served):
    schedule = "deliver a pause@r2; deliver a; wake"
    verdicts = [judge(*histories(served(kind), schedule)).verdict for kind in ("sound", "no-lock")]
    assert verdicts == ["pass", "fail"]


def test_kills_and_disk_errors_reach_the_servers_own_calls(served):
    found = histories(served("sound"), "deliver a crash@4", "deliver a stays-eio@3", "deliver a quota@9; deliver a")
    faults = [entry.text for history in found for entry in history.entries if entry.kind == "fault"]
    assert faults == ["before the server's fsync log", "before the server's write log", "files limited to 9 bytes"]
    assert [judge(history).verdict for history in found] == ["pass"] * 3


def test_an_outage_after_a_clients_own_retry_is_aftermath(served):
    (history,) = histories(served("blind-retry"), "deliver a eio@3; deliver c power@0")
    assert judge(history).families == ["aftermath", "disk", "power"]


def test_a_plan_has_each_fault_at_each_request_and_a_slice_of_it_passes(served):
    plan = Plan(subject := served("sound"), supply=SMALL, scenes=["first delivery"])
    schedules = list(plan.enumerated())
    faults = {f"{action.fault}@{action.at}" for schedule in schedules for action in schedule.actions}
    wanted = ("lose-request", "lose-answer", "delay", "crash", "kill", "pause")
    assert {f"{fault}@{at}" for fault in wanted for at in ("r1", "r2")} | {"crash@3", "crash@4", "eio@4"} <= faults
    one_of_each = {families_of(schedule): schedule for schedule in schedules if families_of(schedule) <= plan.wanted}
    assert {judge(history).verdict for history in campaign.run(subject, one_of_each.values())} == {"pass"}


def test_the_timeline_names_each_request_and_its_server(served):
    (history,) = histories(served("sound", servers=("spare", "db")), "deliver a crash@r2")
    shown = [line.removeprefix("deliver a").strip() for line in timeline.lines(history)]
    assert shown[:5] == ["CRASH before request ADD", "r1 db LOCK", "r2 db ADD", "r3 db LOCK", "r4 db ADD"]


@pytest.mark.parametrize(("kind", "why"), [("broken", "did not start: .*no licence"), ("bypass", "by another way")])
def test_what_the_bench_cannot_see_is_unknown(served, kind, why):
    judgement = judge(*histories(served(kind), "deliver a"))
    assert judgement.verdict == "unknown" and re.search(why, judgement.why)


def test_no_server_outlives_its_trial(served):
    ran = campaign.run(served("outliving"), [parse("deliver a crash@r1", supply=SMALL)], map=map)
    next(ran)
    assert not [each for each in psutil.process_iter(["cmdline"]) if "outliving" in (each.info["cmdline"] or ())]
    ran.close()


def test_shared_memory_goes_with_the_server_that_made_it(served, tmp_path):
    record = tmp_path / "made"
    script = (
        "import ctypes, socket, sys, tempfile; "
        "made = ctypes.CDLL(None).shmget(0, 8, 0o600), tempfile.mkstemp(dir='/dev/shm')[1]; "
        f"print(*made, file=open({str(record)!r}, 'w'), flush=True); "
        "listener = socket.create_server(('127.0.0.1', int(sys.argv[1]))); "
        "[listener.accept()[0].close() for _ in range(99)]"
    )
    histories(served("sound", **{"server.start": [sys.executable, "-c", script, "{port}"]}), "read")
    segment, file = record.read_text().split()
    segments = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert int(segment) >= 0 and segment not in segments and not Path(file).exists()


def test_a_server_whose_port_another_process_takes_is_started_on_a_new_one(served, tmp_path):
    os.mkfifo(told := tmp_path / "told")
    os.mkfifo(taken := tmp_path / "taken")
    first_start = f'[ -p "{told}" ] && echo "$0" > "{told}" && cat "{taken}" && sleep 0.5; exec "$@"'
    server = adapter.resolve(served("sound")).servers[""].start
    subject = served("sound", **{"server.start": ["sh", "-c", first_start, "{port}", *server]})

    with ThreadPoolExecutor() as pool:
        trial = pool.submit(histories, subject, "deliver a")
        with socket.create_server(("127.0.0.1", int(told.read_text()))) as stranger:
            told.unlink()
            taken.write_text("")
            stranger.settimeout(0.05)
            heard = b""
            while not trial.done():
                with suppress(TimeoutError), stranger.accept()[0] as caller:
                    heard += caller.recv(100)
    assert (heard, judge(*trial.result()).verdict) == (b"", "pass")


def test_a_server_must_be_told_its_port_and_a_network_fault_needs_a_server(served):
    with pytest.raises(LabError, match="must tell it to listen on"):
        adapter.resolve(served("sound", **{"server.start": [sys.executable]}))
    with pytest.raises(LabError, match=r"has no \[server\]"):
        histories("sqlite", "deliver a delay@r1")


@pytest.mark.parametrize(
    ("request_", "shown"),
    [
        (b"Q\0\0\0\x0bCOMMIT\0", "COMMIT"),
        (b"Q\0\0\0RCREATE TABLE t(id int)\0", "CREATE TABLE t"),
        (b"P\0\0\0\x40\0insert into payments values ('hunter2')\0", "insert into payments values"),
        (b"Q\0\0\0\x30ALTER ROLE a PASSWORD 'hunter2'\0", "ALTER ROLE a"),
        (b"p\0\0\0\x13select hunter2\0", ""),
        (b"\1\0\0\0\0\0\x20\5PLAIN\0\0\0\x0c\0lab\0hunter2", ""),
        (b"*2\r\n$4\r\nAUTH\r\n$7\r\nhunter2\r\n", ""),
        (b"*4\r\n$5\r\nHELLO\r\n$1\r\n3\r\n$4\r\nAUTH\r\n$7\r\nhunter2\r\n", "HELLO"),
        (b"PUT /lab/a?X-Amz-Signature=hunter2 HTTP/1.1\r\n", "PUT /lab/a"),
        (b"GET / HTTP/1.1\r\nAuthorization: Basic hunter2\r\n", "GET /"),
        (b'{"pw": "hunter2"}\n', "pw"),
        (b"hunter2\r\n", ""),
    ],
)
def test_a_request_is_shown_without_its_credentials(request_, shown):
    assert opening(request_) == shown
