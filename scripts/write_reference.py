"""Prints docs/reference.md from the registries. `make schemas` runs it."""

from robustgate.cli.describing import registries

PAGES = {
    "attacks": ("threats.md", "Settings"),
    "objectives": ("threats.md", ""),
    "schedules": ("threats.md", "Settings"),
    "corruptions": ("threats.md", "Level"),
    "faults": ("faults.md", "Level"),
    "defenses": ("defenses.md", "Settings"),
    "vision-language attacks": ("vlm-methods.md", "Settings"),
    "vision-language defenses": ("vlm-methods.md", "Settings"),
    "checks": ("thresholds.md", "Limit"),
    "formats": ("victims.md", ""),
    "environments": ("environments.md", ""),
}
OPENING = """# Reference

Every name that a YAML file may use. `make schemas` writes this page from the code, and
`robustgate list` prints the same for the version that you have installed."""


def section(title: str, entries: dict[str, str]) -> str:
    page, column = PAGES[title]
    rows = (f"| `{name}` | {text} |" for name, text in entries.items())
    table = "\n".join([f"| Name | {column} |", "|---|---|", *rows])
    body = table if column else ", ".join(f"`{name}`" for name in entries)
    return f"## [{title.capitalize()}]({page})\n\n{body}"


def reference() -> str:
    return "\n\n".join([OPENING, *(section(*each) for each in registries().items())])


if __name__ == "__main__":
    print(reference())
