import time


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"no progress in {timeout_s} s"
        time.sleep(0.01)
