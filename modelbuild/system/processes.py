"""Says how a process ended."""

import signal


def ending(code: int) -> str:
    """`code` is negative for a signal, as in `subprocess`."""
    if code >= 0:
        return f"exited with code {code} before it finished"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), most likely for lack of memory; try a smaller -j"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"crashed with {name} ({signal.strsignal(-code)})"
