from distrl.cli import shared
from distrl.cli.shared import JsonOption, RunArgument


def command(run: RunArgument, json: JsonOption = False) -> None:
    """Show how a live or ended run stands."""
    from distrl.experiments import formatting
    from distrl.storage import directory

    summary = directory.read_summary(run)
    if json:
        shared.print_json(summary)
        return
    error = {"error": summary["error"]} if "error" in summary else {}
    shared.print_facts({"status": formatting.state(summary), **formatting.facts(summary), **error})
