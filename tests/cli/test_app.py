"""The command as a process: what it imports, and how it ends when it is cut short."""

import os
import signal
import subprocess
import sys

from tests.servers import COMMAND


def imported_by(*arguments):
    """The packages and modules that a command imports."""
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-1000:]
    return {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}


def test_help_and_calls_to_a_server_import_no_kernels(line, write):
    assert not imported_by("--help") & {"numba", "torch"}
    assert not imported_by("predict", *line, "--head", "a", "--tail", "b") & {"numba", "torch", "pyarrow"}
    evaluating = imported_by("evaluate", *line, "--test", write("test.txt", "a\tnext\tb\n"))
    assert "pyarrow" in evaluating and not evaluating & {"numba", "torch", "pandas.core"}


def test_a_closed_pipe_ends_the_command_quietly(line):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        done = subprocess.run([*COMMAND, "models", *line[1:]], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


def test_an_interrupt_is_one_line(line, tmp_path):
    os.mkfifo(tmp_path / "test.txt")
    command = ["env", "--default-signal=INT", *COMMAND]  # a background job would ignore the signal
    arguments = ["evaluate", *line, "--test", tmp_path / "test.txt"]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE) as process:
        with (tmp_path / "test.txt").open("w"):  # returns once the command is reading
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"error: interrupted\n", 1)
