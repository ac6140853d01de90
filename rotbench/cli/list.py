"""The command `rotbench list`."""

from typing import TYPE_CHECKING

import click

from rotbench.cli.output import reports

if TYPE_CHECKING:
    from rotbench.output.tables import Document


@click.command("list", epilog="\b\nExample:\n  rotbench list --markdown losses.md")
@reports
def command() -> tuple["Document", bool]:
    """List the built-in losses, with their parameters and sources."""
    from rotbench.losses.catalogue import RECORDS
    from rotbench.losses.parameters import spelled
    from rotbench.losses.under_test import choices, defaults
    from rotbench.output.tables import Document, Table

    losses, records = [], []
    for name, record in RECORDS.items():
        loss = {"loss": name, "summary": record.summary, "source": record.source}
        words = [
            f"{key}={'|'.join(choices(name, key)) or spelled(value)}" for key, value in defaults(name).items()
        ]
        losses.append(loss | {"parameters": defaults(name)})
        records.append(loss | {"parameters": " ".join(words)})

    def table(title: str, columns: list[str], note: str = "") -> Table:
        rows = [[record[key] for key in columns] for record in records]
        return Table(title, columns, rows, note, labels=len(columns))

    note = "The first of several choices is the default. Set parameters as in --loss kld:tau=1,sqrt=false."
    tables = table("Losses", ["loss", "summary", "source"]), table("Parameters", ["loss", "parameters"], note)
    return Document("list", [*tables], records, {"losses": losses}), True
