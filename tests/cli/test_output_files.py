"""What `read` does to an existing output file, and when it cannot write."""

import stat
import subprocess
from pathlib import Path

from tests.cli.support import PROGRAM, run_cli

FLAGS = ("--columns", "country", "--where", "country = 'DE'", "--limit", "1", "--format", "csv")


def test_read_replaced_file_keeps_permissions(shop):
    path = Path("orders.csv")
    path.touch(0o600)

    assert run_cli("read", shop.orders.path, *FLAGS, "--output", path).exit_code == 0

    assert path.read_text() == "country\nDE\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_read_to_descriptor_path_appends_to_its_file(shop):
    path = Path("orders.csv")
    path.write_text("earlier\n")

    with path.open("a") as file:
        result = run_cli("read", shop.orders.path, *FLAGS, "--output", f"/dev/fd/{file.fileno()}")

    assert result.exit_code == 0
    assert path.read_text() == "earlier\ncountry\nDE\n"


def test_read_output_with_trailing_slash_is_rejected(shop):
    result = run_cli("read", shop.orders.path, *FLAGS, "--output", "exports/")

    assert result.exit_code == 2
    assert not Path("exports").exists()


def test_read_to_full_device_reports_storage_error(shop):
    with open("/dev/full", "wb") as file:
        command = [PROGRAM, "read", shop.orders.path, *FLAGS]
        process = subprocess.run(
            command, stdout=file, stderr=subprocess.PIPE, text=True, check=False
        )

    assert process.returncode == 75
    assert process.stderr == "StorageError: Cannot write stdout: No space left on device\n"
