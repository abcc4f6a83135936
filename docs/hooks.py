"""MkDocs hook that replaces each `<!-- flags: COMMAND -->` comment with a table built from the command's `--help`."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS_COMMENT = re.compile(r"<!-- flags: (\w+) -->")


def on_page_markdown(markdown: str, **_: object) -> str:
    return FLAGS_COMMENT.sub(lambda match: render_help(read_help(match[1])), markdown)


def read_help(command: str) -> str:
    environment = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    arguments = [sys.executable, "-m", "torchrl_suf", command, "--help"]
    return subprocess.check_output(arguments, cwd=ROOT, env=environment, encoding="utf-8")


def parse_flags(help_text: str) -> dict[str, str]:
    """Map each flag's usage to its description. Tyro draws them in boxes, and indents continuation lines."""
    descriptions: dict[str, str] = {}
    usage = None
    for line in re.findall(r"^│ (.*?) *│$", help_text, re.MULTILINE):
        if line.startswith(" "):
            descriptions[usage] = f"{descriptions[usage]} {line.strip()}".strip()
        else:
            usage, _, description = line.partition("  ")
            descriptions[usage] = description.strip()
    if descriptions.pop("-h, --help", None) is None:
        raise ValueError(f"cannot parse the --help output:\n{help_text}")
    return descriptions


def simplify_usage(usage: str) -> str:
    """Remove the `None` alternative that Tyro lists for optional settings."""
    return re.sub(r"\{(\[.*\])\}", r"\1", usage.replace("{None}|", "").replace("{None,", "{"))


def render_help(help_text: str) -> str:
    summary = help_text.partition("╭")[0].strip().split("\n\n")[-1]
    rows = [
        f"| `{simplify_usage(usage)}` | {description.removesuffix(' (default: None)')} |"
        for usage, description in parse_flags(help_text).items()
    ]
    return "\n".join([summary, "", "| Flag | Description |", "|---|---|", *rows]) if rows else summary
