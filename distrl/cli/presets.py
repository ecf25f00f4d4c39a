def command() -> None:
    """List the presets, with what each needs and reaches."""
    from distrl.config.presets import describe_all

    presets = describe_all()
    width = max(len(preset.name) for preset in presets)
    for preset in presets:
        print(f"{preset.name:<{width}}  {preset.about}")
        print(f"{'':<{width}}    needs: {preset.needs}")
        print(f"{'':<{width}}    reaches: {preset.reaches}")
