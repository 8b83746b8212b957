"""The built-in environments. Each module is imported only when its environment is made."""

from agentgym.core.registry import publish_to_gymnasium, register

for _id, _factory, _needs in [
    ("ALFWorld-v0", "alfworld.env:ALFWorld", ["data", "extra:alfworld"]),
    ("Code-v0", "code.env:Code", ["sandbox", "data"]),
    ("FrozenLake-v0", "games.frozen_lake:FrozenLake", []),
    ("GuessNumber-v0", "games.guess_number:GuessNumber", []),
    ("Household-v0", "household.env:Household", []),
    ("Lookup-v0", "lookup:Lookup", []),
    ("Math-v0", "maths:Math", ["sandbox", "data", "extra:math"]),
    ("Minesweeper-v0", "games.minesweeper:Minesweeper", []),
    ("Mix-v0", "mix:Mix", []),
    ("Points24-v0", "games.points24:Points24", []),
    ("ReasoningGym-v0", "adapters.reasoning_gym:ReasoningGym", ["extra:reasoning-gym"]),
    ("RockPaperScissors-v0", "games.rock_paper_scissors:RockPaperScissors", []),
    ("SWE-v0", "swe.env:SWE", ["sandbox"]),
    ("Search-v0", "search.env:search", ["extra:search"]),
    ("Sokoban-v0", "games.sokoban:Sokoban", []),
    ("Sudoku-v0", "games.sudoku:Sudoku", []),
    ("Terminal-v0", "terminal.env:terminal", ["sandbox"]),
    ("TextArena-v0", "adapters.textarena:TextArena", ["extra:textarena"]),
]:
    register(_id, f"{__name__}.{_factory}", needs=_needs)
    publish_to_gymnasium(_id)
