def command() -> None:
    """List the presets, with what each needs and reaches."""
    from distrl.config.presets import KINDS, describe_all

    presets = describe_all()
    width = max(len(preset.name) for preset in presets)
    for kind in KINDS:
        print(f"{kind}:" if kind == KINDS[0] else f"\n{kind}:")
        for preset in (one for one in presets if one.kind == kind):
            print(f"{preset.name:<{width}}  {preset.about}")
            print(f"{'':<{width}}    needs: {preset.needs}")
            print(f"{'':<{width}}    reaches: {preset.reaches}")
