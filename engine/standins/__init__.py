"""Stand-ins for the device, the model and the outside world. They run only in an engine's process."""


def platform_plugin() -> str:
    return f"{__name__}.platform.NoDevice"
