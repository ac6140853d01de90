from typing import TYPE_CHECKING

import click

from rotbench.cli.output import reports

if TYPE_CHECKING:
    from rotbench.output.tables import Document


@click.command("list")
@reports
def command() -> tuple["Document", bool]:
    """Show the losses, their parameters and their sources."""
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
    columns = ["loss", "parameters", "summary", "source"]
    note = "Of several choices, the first is the default. Set parameters as in --loss kld:tau=1,sqrt=false."
    table = Table("Losses", columns, [[record[key] for key in columns] for record in records], note, labels=4)
    return Document("list", [table], records, {"losses": losses}), True
