"""No failure leaves a partial output or modifies an input or an existing output."""

import gzip
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from astropy.io import fits
from harness import field

from dia_tools.io.tables import MIN_CHUNK_ROWS

ROOT = Path(__file__).parents[2]
WRITERS = {line.split()[0]: line.format(name) for name, line in field.USES}


def start_command(runner, *arguments, **streams):
    streams = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.Popen(
        [ROOT / "bin" / arguments[0], *arguments[1:]], cwd=runner.directory, **streams
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_partial_files(runner):
    return list(runner.directory.glob(".dia-*.part"))


def write_stdin_until_output_exists(runner, process):
    header, *body = (runner / "candidates.csv").read_bytes().splitlines(keepends=True)
    process.stdin.write(header + b"".join(body) * (3 * MIN_CHUNK_ROWS // 2 // len(body)))
    process.stdin.flush()
    wait_until(lambda: any(path.stat().st_size for path in list_partial_files(runner)))


def get_output_name(line):
    return next(word for word in reversed(line.split()) if word.startswith("out."))


@pytest.mark.parametrize("command", WRITERS)
def test_full_disk_preserves_existing_output(runner, command):
    line, output = WRITERS[command], get_output_name(WRITERS[command])
    (runner / output).write_text("earlier")
    uses_temporary_file = command in ("dia-stack", "dia-classify")  # and fills it first
    runner.assert_fails(
        line, "TMPDIR" if uses_temporary_file else "out.", "too large", max_file_bytes=260
    )
    assert (runner / output).read_text() == "earlier"


@pytest.mark.parametrize("command", WRITERS)
def test_commands_reject_output_that_is_an_input(runner, command):
    line = WRITERS[command]
    source = next(word for word in line.split() if word in field.READERS)
    original = (runner / source).read_bytes()
    (runner / get_output_name(line)).symlink_to(source)
    runner.assert_fails(line, "also an input", status=2)
    assert (runner / source).read_bytes() == original


@pytest.mark.parametrize("command", sorted(WRITERS.keys() - {"dia-hotpants"}))
def test_commands_preserve_fits_file_of_another_program(runner, command):
    line, output = WRITERS[command], get_output_name(WRITERS[command])
    fits.writeto(runner / output, *runner.read_frame())
    original = (runner / output).read_bytes()
    runner.assert_fails(line, output, "--force", status=2)
    assert (runner / output).read_bytes() == original


def test_align_replaces_own_output_and_forced_output(runner):
    line, expected = "dia-align ref.fits new.fits -o ", (runner / "pair.fits").read_bytes()
    (runner / "raw.fits.gz").write_bytes(gzip.compress(expected))
    runner.run(line + "pair.fits")
    for name in ("diff.fits", "raw.fits.gz"):  # dia-align is in the history of both
        runner.assert_fails(line + name, name, "--force", status=2)
        runner.run(f"{line}{name} --force")
        assert (runner / name).read_bytes() == expected
    runner.run("dia-hotpants -inim new.fits -tmplim new.fits -outim pair.fits -v 0")


def test_simulate_preserves_frames_of_another_program(runner):
    fits.writeto(runner / "new.fits", *runner.read_frame(), overwrite=True)
    originals = {name: (runner / name).read_bytes() for name in ("ref.fits", "new.fits")}
    runner.assert_fails(f"{field.SIMULATE} --seed 1", "new.fits", "--force", status=2)
    assert originals == {name: (runner / name).read_bytes() for name in originals}
    runner.run(f"{field.SIMULATE} --force")
    assert fits.getval(runner / "new.fits", "DIAKIND") == "frame"


def test_documented_script_distinguishes_unusable_data_from_broken_file(runner, shell):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/limits.md").read_text(), re.DOTALL)[1]
    fits.writeto(runner / "new.fits", 0 * runner.read_frame()[0], overwrite=True)
    assert shell(script, forked=True).stdout.startswith(b"unusable data")
    (runner / "new.fits").write_text("not FITS")
    assert shell(script, forked=True).stdout.startswith(b"broken file")


def test_simulate_on_full_disk_preserves_existing_output(runner):
    original = (runner / "ref.fits").read_bytes()
    runner.assert_fails(f"{field.SIMULATE} --seed 1", "ref.fits", "too large", max_file_bytes=9000)
    assert (runner / "ref.fits").read_bytes() == original


def test_features_rejects_redirection_to_its_input(runner, shell):
    original = (runner / "candidates.csv").read_bytes()
    shell("dia-features candidates.csv >> candidates.csv", status=2)
    shell("dia-features -o candidates.csv < candidates.csv", status=2, forked=True)
    assert (runner / "candidates.csv").read_bytes() == original


def test_features_reports_unopenable_output(runner):
    (runner / "loop").symlink_to("loop")
    for name in ("absent/out.csv", "absent/", "new.fits/out.csv", "n" * 300):
        runner.assert_fails(f"dia-features candidates.csv -o {name}", name)
    runner.assert_fails("dia-features candidates.csv -o ''", "empty", status=2)
    runner.assert_fails("dia-features candidates.csv -o .", "directory")
    runner.assert_fails("dia-features loop -o out.csv", "loop")


def test_error_distinguishes_full_device_from_full_tmpdir(runner, shell):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    result = shell("dia-features candidates.csv > /dev/full", status=1)
    assert result.stderr == "dia-features: standard output: No space left on device\n"
    runner.assert_fails("dia-features candidates.csv", "TMPDIR", max_file_bytes=260)


def test_output_preserves_symlink_and_mode(runner):
    (runner / "target").touch(0o640)
    (runner / "link").symlink_to("target")
    runner.run("dia-features candidates.csv -o link")
    assert (runner / "link").is_symlink() and (runner / "target").stat().st_mode & 0o777 == 0o640
    assert (runner / "target").read_bytes() == (runner / "features.csv").read_bytes()


def test_dev_stdout_preserves_append_redirection(runner, shell):
    shell("echo first > log; dia-features candidates.csv -o /dev/stdout >> log")
    assert (runner / "log").read_bytes() == b"first\n" + (runner / "features.csv").read_bytes()


def test_closed_pipe_exits_zero_without_message(runner):
    for arguments in (("dia-subtract", "pair.fits"), ("dia-features", "candidates.csv")):
        reader, writer = os.pipe()
        os.close(reader)
        process = start_command(runner, *arguments, stdout=writer)
        os.close(writer)
        assert (process.communicate()[1], process.returncode) == (b"", 0)


def test_commands_reject_closed_streams_and_terminals(runner, shell):
    assert "closed" in shell("dia-features candidates.csv >&-", status=2).stderr
    assert "no input" in shell("dia-features -o out.csv <&-", status=2).stderr
    controller, terminal = pty.openpty()
    reading_process = start_command(runner, "dia-features", stdin=terminal)
    writing_process = start_command(runner, "dia-subtract", "pair.fits", stdout=terminal)
    assert b"no input" in reading_process.communicate()[1] and reading_process.returncode == 2
    assert b"binary" in writing_process.communicate()[1] and writing_process.returncode == 2
    os.close(controller), os.close(terminal)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_write_preserves_existing_output(runner, signal_number):
    (runner / "out.csv").write_text("earlier")
    # Background jobs, which may include this test run, inherit SIGINT as ignored.
    popen_options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = start_command(runner, "dia-features", "-o", "out.csv", **popen_options)
    write_stdin_until_output_exists(runner, process)
    process.send_signal(signal_number)
    assert process.wait(60) == -signal_number and process.communicate()[1] == b""
    assert (runner / "out.csv").read_text() == "earlier"
    assert len(list_partial_files(runner)) == (signal_number == signal.SIGKILL)


def test_sigterm_terminates_writer_blocked_on_pipe(runner):
    header, *body = (runner / "candidates.csv").read_bytes().splitlines(keepends=True)
    (runner / "many.csv").write_bytes(header + b"".join(body) * 400)
    with start_command(runner, "dia-features", "many.csv", stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_concurrent_writers_leave_complete_last_output(runner):
    slow_process = start_command(runner, "dia-features", "-o", "out.csv")
    wait_until(lambda: list_partial_files(runner))
    runner.run("dia-features faint.csv -o out.csv")
    assert (runner / "out.csv").read_bytes() == (runner / "training.csv").read_bytes()
    slow_process.communicate((runner / "candidates.csv").read_bytes())
    assert slow_process.returncode == 0 and not list_partial_files(runner)
    assert (runner / "out.csv").read_bytes() == (runner / "features.csv").read_bytes()


def test_late_row_error_writes_no_rows(runner, shell):
    header, *body = (runner / "candidates.csv").read_bytes().splitlines(keepends=True)
    (runner / "late.csv").write_bytes(header + b"".join(body) * 2500 + b"1,2\n")
    result = shell("dia-features late.csv | dia-classify -o out.csv", status=1, forked=True)
    assert "line 15002" in result.stderr and "check the stage before" in result.stderr
    assert not (runner / "out.csv").exists()


def test_recipes_with_pipes_set_pipefail():
    patterns = ("Makefile", "dia_tools/**/*.mk", "study/*.mk", "study/Makefile", "examples/**/*")
    recipes = [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    pipe_recipes = [path for path in recipes if b"| dia-" in path.read_bytes()]
    assert len(pipe_recipes) >= 2
    assert [path for path in pipe_recipes if b"pipefail" not in path.read_bytes()] == []


def test_internal_error_exits_70_with_one_line(runner, shell):
    (runner / "sitecustomize.py").write_text(
        "import dia_tools.learn.features as features\nfeatures.add_features = None\n"
    )
    result = shell("PYTHONPATH=. dia-features candidates.csv -o out.csv", status=70)
    assert result.stderr.startswith("dia-features: internal error at ")
    assert result.stderr.count("\n") == 1 and not (runner / "out.csv").exists()
