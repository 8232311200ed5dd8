"""Runs a command in a process that kills itself."""

import subprocess
import sys

# Sends itself a signal just before its Nth rename, removal or change to the journal.
VICTIM = """
import itertools, os, sys
import uctk
from uctk.cli import main
import sqlite3
from uctk.score import recorder
moment, signal = int(sys.argv.pop(1)), int(sys.argv.pop(1))
events = itertools.count()
def tick(*_):
    if next(events) == moment:
        os.kill(os.getpid(), signal)
sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and tick())
connect = sqlite3.connect
def traced(*arguments, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(tick)
    return database
sqlite3.connect, recorder._COMMIT_SECONDS = traced, 0.01
try:
    main()
finally:
    print(next(events))
"""


def victim(moment, sent, *arguments):
    command = [sys.executable, "-c", VICTIM, str(moment), str(int(sent)), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
