"""The built-in environments. Each module is imported only when its environment is made."""

from agentgym.core.registry import publish_to_gymnasium, register

for _id, _factory, _needs in [
    ("Code-v0", "code.env:Code", ["sandbox", "data"]),
    ("GuessNumber-v0", "guess_number:GuessNumber", []),
    ("Lookup-v0", "lookup:Lookup", []),
    ("Math-v0", "maths:Math", ["sandbox", "data", "extra:math"]),
    ("SWE-v0", "swe.env:SWE", ["sandbox"]),
    ("Terminal-v0", "terminal.env:terminal", ["sandbox"]),
]:
    register(_id, f"{__name__}.{_factory}", needs=_needs)
    publish_to_gymnasium(_id)
