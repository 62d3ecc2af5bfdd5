import gc
import logging
import os
import signal
import sys
import threading
import warnings

import qconvert


def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)]
    collector = gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()
    streams = sys.stdout, sys.stderr, list(logging.root.handlers), list(warnings.filters)
    return collector, handlers, streams, dict(os.environ), os.getcwd(), sys.getrecursionlimit()


def test_a_call_leaves_the_process_as_it_is_even_while_it_runs(model, tmp_path):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "first")  # libraries add filters as they are imported
    seen, threads, descriptors = [state()], set(threading.enumerate()), set(os.listdir("/dev/fd"))
    qconvert.quantize(model, "fp8-token", output=tmp_path / "out", progress=lambda *_: seen.append(state()))
    qconvert.verify(tmp_path / "out", model, progress=lambda *_: seen.append(state()))
    assert len(seen) > 2 and all(each == state() for each in seen)
    assert set(threading.enumerate()) <= threads and len(os.listdir("/dev/fd")) <= len(descriptors)
