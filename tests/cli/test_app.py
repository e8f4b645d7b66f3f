"""The command as a process: what it imports, and how it ends when it is cut short."""

import os
import signal
import subprocess
import sys

from tests.servers import COMMAND


def test_help_and_calls_to_a_server_import_no_kernels(line):
    without = "import sys; sys.modules.update(numba=None, torch=None); from gausscore.__main__ import main; main()"
    for arguments, expected in ((["--help"], "evaluate"), (["models", *line[1:]], "line")):
        assert expected in subprocess.check_output([sys.executable, "-c", without, *arguments], text=True)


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
