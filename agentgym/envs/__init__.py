"""The built-in environments. Each module is imported only when its environment is made."""

from agentgym.gym.registry import publish_to_gymnasium, register

for _id, _factory, _needs in [
    ("ALFWorld-v0", "envs.alfworld.env:ALFWorld", ["data", "extra:alfworld"]),
    ("BFCL-v0", "envs.bfcl.env:bfcl", ["package:bfcl-eval"]),
    ("Checklist-v0", "envs.checklist.env:Checklist", []),
    ("Code-v0", "envs.code.env:Code", ["sandbox", "data"]),
    ("FrozenLake-v0", "envs.games.frozen_lake:FrozenLake", []),
    ("FrozenLake-v1", "envs.games.frozen_lake:FrozenLakeV1", []),
    ("GuessNumber-v0", "envs.games.guess_number:GuessNumber", []),
    ("GuessNumber-v1", "envs.games.guess_number:GuessNumberV1", []),
    ("Household-v0", "envs.household.env:Household", []),
    ("KuhnPoker-v0", "envs.matches.kuhn_poker:KuhnPoker", []),
    ("Lookup-v0", "envs.lookup:Lookup", []),
    ("Lookup-v1", "envs.lookup:LookupV1", []),
    ("Math-v0", "envs.maths.env:Math", ["sandbox", "data", "extra:math"]),
    ("MemoryWriter-v0", "envs.memory_writer:MemoryWriter", []),
    ("Minesweeper-v0", "envs.games.minesweeper:Minesweeper", []),
    ("Minesweeper-v1", "envs.games.minesweeper:MinesweeperV1", []),
    ("MiniWoB-v0", "envs.miniwob.env:MiniWoB", ["chromium", "extra:miniwob"]),
    ("Mix-v0", "gym.mix:Mix", []),
    ("Mix-v1", "gym.mix:MixV1", []),
    ("Points24-v0", "envs.games.points24:Points24", []),
    ("ReasoningGym-v0", "envs.adapters.reasoning_gym:ReasoningGym", ["extra:reasoning-gym"]),
    ("RockPaperScissors-v0", "envs.games.rock_paper_scissors:RockPaperScissors", []),
    ("RockPaperScissors-v1", "envs.games.rock_paper_scissors:RockPaperScissorsV1", []),
    ("SWE-v0", "envs.swe.env:SWE", ["sandbox"]),
    ("Search-v0", "envs.search.env:search_v0", ["extra:search"]),
    ("Search-v1", "envs.search.env:search_v1", ["extra:search"]),
    ("Sokoban-v0", "envs.games.sokoban:Sokoban", []),
    ("Sudoku-v0", "envs.games.sudoku:Sudoku", []),
    ("Tau2-v0", "envs.tau2.env:Tau2", ["data"]),
    ("Terminal-v0", "envs.terminal.env:terminal", ["sandbox"]),
    ("TextArena-v0", "envs.adapters.textarena:TextArena", ["extra:textarena"]),
    ("TextArena-v1", "envs.adapters.textarena:TextArenaV1", ["extra:textarena"]),
    ("TextArenaMatch-v0", "envs.adapters.textarena_match:TextArenaMatch", ["extra:textarena"]),
    ("TicTacToe-v0", "envs.matches.tic_tac_toe:TicTacToe", []),
    ("Zoom-v0", "envs.zoom:Zoom", []),
]:
    register(_id, f"agentgym.{_factory}", needs=_needs)
    publish_to_gymnasium(_id)
