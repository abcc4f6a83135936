"""The subprocess of one job. It saves a checkpoint and exits when its stdin closes, so it is never orphaned."""

import json
import logging
import os
import signal
import sys
import threading
import traceback

from torchrl_suf.errors import describe_error


def main() -> None:
    """Run the `Job` that `sys.argv[1]` holds as JSON, and write any error message to its error file."""
    threading.Thread(target=_terminate_on_stdin_close, daemon=True).start()
    from torchrl_suf.sweeps.jobs import Job, run_job  # this import is slow, so the thread starts first

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("torchrl_suf").setLevel(logging.INFO)
    job = Job(**json.loads(sys.argv[1]))
    try:
        run_job(job)
    except Exception as error:
        traceback.print_exc()
        job.get_file_path("error").write_text(describe_error(error), "utf-8", "replace")
        sys.exit(1)


def _terminate_on_stdin_close() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
