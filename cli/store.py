"""`layoutc store`: the copies that `run --auto` has made."""

import json
from typing import Any

import click

from layoutc.cli.messages import say
from layoutc.errors import LayoutcError
from layoutc.words import plural, size_text, table


@click.command("store", short_help="List or clear the copies that `run --auto` made.")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--clear", is_flag=True, help="Remove them. The originals are never touched.")
@click.option("--prune", is_flag=True, help="Remove those whose source is gone or has changed.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(names: tuple[str, ...], clear: bool, prune: bool, as_json: bool) -> None:
    """List the interleaved copies that `layoutc run --auto` keeps, or those whose source has a NAME in its path.

    They are in the folder LAYOUTC_STORE, by default `models` in layoutc's cache.

    \b
    Examples:
      layoutc store
      layoutc store --prune
      layoutc store --clear Qwen3
      layoutc store --clear
    """
    from layoutc.rewriter.store import entries, store_folder

    sources = {entry: record.origin if (record := entry.record) else entry.folder.name for entry in entries()}
    for name in names:
        if not any(name in source for source in sources.values()):
            raise LayoutcError(f"{name}: {store_folder()} holds no such model. `layoutc store` lists them.")
    rows: list[dict[str, Any]] = []
    for entry, source in sources.items():
        if not names or any(name in source for name in names):
            row = {"source": source, "target": entry.record and entry.record.target, "bytes": entry.size}
            row["state"] = entry.state
            if clear:
                entry.remove()
            if clear or (prune and entry.prune()):
                row["state"] = "removed"
            rows.append(row | {"folder": str(entry.folder)})
    if as_json:
        click.echo(json.dumps({"folder": str(store_folder()), "models": rows}, indent=2))
        return
    cells = [[row["source"], row["target"] or "", size_text(row["bytes"]), row["state"]] for row in rows]
    kept = entries()
    total = f"{store_folder()} holds {plural(len(kept), 'model')}, {size_text(sum(each.size for each in kept))}."
    say("\n".join([*(table([["source", "target", "size", "state"], *cells], "<<><") if rows else []), total]))
