from distrl.cli import shared
from distrl.cli.shared import ConfigArgument, JsonOption, OverridesArgument


def command(
    config: ConfigArgument, overrides: OverridesArgument = None, json: JsonOption = False
) -> None:
    """Validate a config, try its env and print the plan, without Ray."""
    from distrl.cli.findings import in_words
    from distrl.runtime.checking import check

    with shared.others_to_stderr():
        findings = check(config, overrides or ())
    if json:
        shared.print_json(findings)
    else:
        shared.print_facts(in_words(findings))
