"""What a page shows at one moment, and how that reads as text."""

import json
from dataclasses import dataclass

_CONTROLS = ("button", "checkbox", "radio", "option", "a")


@dataclass(frozen=True)
class Element:
    """Something visible. `x` and `y` are its middle, and `name` is its #id or first .class."""

    ref: int
    kind: str
    name: str
    text: str
    value: str | None
    states: list[str]
    color: str
    x: int
    y: int
    width: int
    height: int

    def line(self) -> str:
        is_plain_control = self.text and self.kind in _CONTROLS
        words = [f"[{self.ref}]", self.kind if is_plain_control else self.kind + self.name]
        if self.text:
            words.append(_quoted(self.text))
        if self.value is not None:
            words.append(f"value={_quoted(self.value)}")
        words += self.states
        if self._needs_its_place:
            words += [f"at {self.x},{self.y}", f"size {self.width}x{self.height}", self.color]
        return " ".join(words).rstrip()

    @property
    def _needs_its_place(self) -> bool:
        """Words are enough for a control or for prose, but not for what is drawn, dragged or scrolled."""
        if "scrollable" in self.states:
            return True
        if self.value is not None or (self.text and self.kind in _CONTROLS):
            return False
        return not self.text or bool(self.color) or self.kind == "li"


@dataclass(frozen=True)
class View:
    instruction: str
    elements: list[Element]
    raw_reward: float | None
    """The page's reward with no discount for time, or None while its episode goes on."""

    def listing(self) -> str:
        return "\n".join(element.line() for element in self.elements) or "(nothing is visible)"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
