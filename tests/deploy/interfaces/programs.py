"""Commands, flags, settings and metrics, as the built programs tell them."""

import json
import re

from conftest import run


def commands(*command):
    """A command's flags and arguments, and those of the commands under it."""
    name, text = " ".join(command), run(*command, "--help")

    def section(title):
        body = re.search(rf"^{title}:\n((?:.+\n)+)", text, re.MULTILINE)
        return re.findall(r"^  (\S+)", body[1], re.MULTILINE) if body else []

    yield name
    for flags in re.findall(r"^  (-[-\w,]+)", text, re.MULTILINE):
        yield from (f"{name} {flag}" for flag in flags.split(",") if flag not in ("-h", "--help"))
    for place, argument in enumerate(section("Positionals"), 1):
        yield f"{name}, argument {place}: {argument}"
    for subcommand in section("Subcommands"):
        yield from commands(*command, subcommand)


def settings():
    shown = run("kvdepot", "config", "show", "/dev/stdin", "--json", input="tenants: {NAME: {}}")
    return (setting["key"] for setting in json.loads(shown)["settings"])


def metrics(page):
    """Each family's type and labels, and those values of labels that are the daemon's own words."""
    for line in page.splitlines():
        if typed := re.fullmatch(r"# TYPE (\w+) (\w+)", line):
            family = typed[1]
            yield f"{family} is a {typed[2]}"
        elif not line.startswith("#"):
            for label, value in re.findall(r'(\w+)="([^"]*)"', line):
                fixed = label in ("operation", "tier")
                yield f"{family} has {label}" + (f'="{value}"' if fixed else "")
