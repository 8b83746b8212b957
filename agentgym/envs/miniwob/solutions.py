"""Scripted solutions. Each sees only the instruction and the listed elements, and gives the next move."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from agentgym.envs.miniwob.view import Element, View


@dataclass(frozen=True)
class Move:
    """A click on an element or, with a text, filling it in."""

    element: Element
    text: str | None = None


def _quoted(view: View) -> list[str]:
    return re.findall(r'"(.*?)"', view.instruction)


def _between(view: View, before: str, after: str) -> str:
    return view.instruction.partition(before)[2].rpartition(after)[0]


def _all(view: View, *kinds: str) -> list[Element]:
    return [element for element in view.elements if element.kind in kinds]


def _labelled(view: View, kind: str, text: str) -> Element:
    return {element.text: element for element in _all(view, kind)}[text]


def _submit(view: View) -> Move:
    return Move(_all(view, "button")[-1])


def _fill_and_submit(view: View, *texts: str) -> Move:
    fields = _all(view, "input:text", "input:password", "select")
    for field, text in zip(fields, texts, strict=False):
        if field.value != text:
            return Move(field, text)
    return _submit(view)


def _click_button(view: View) -> Move:
    return Move(_labelled(view, "button", _quoted(view)[0]))


def _click_link(view: View) -> Move:
    return Move(_labelled(view, "span", _quoted(view)[0]))


def _click_tab(view: View) -> Move:
    return Move(_labelled(view, "a", _between(view, "Click on ", ".")))


def _click_dialog(view: View) -> Move:
    return Move(_labelled(view, "button", "Close"))


def _click_checkboxes(view: View) -> Move:
    wanted = _between(view, "Select ", " and click").split(", ")
    for box in _all(view, "checkbox"):
        if (box.text in wanted) != ("checked" in box.states):
            return Move(box)
    return _submit(view)


def _click_option(view: View) -> Move:
    option = _labelled(view, "radio", _between(view, "Select ", " and click"))
    return _submit(view) if "checked" in option.states else Move(option)


def _choose_list(view: View) -> Move:
    return _fill_and_submit(view, _between(view, "Select ", " from the list"))


def _focus_text(view: View) -> Move:
    position = int(_between(view, "into the ", " input")[0])
    return Move(_all(view, "input:text")[position - 1])


def _enter_quoted(view: View) -> Move:
    return _fill_and_submit(view, *_quoted(view))


def _enter_password(view: View) -> Move:
    [password] = _quoted(view)
    return _fill_and_submit(view, password, password)


def _read_table(view: View) -> Move:
    cells = [cell.text for cell in _all(view, "td")]
    table = dict(zip(cells[::2], cells[1::2], strict=True))
    return _fill_and_submit(view, table[_between(view, "value of ", " into the")])


def _simple_arithmetic(view: View) -> Move:
    problem = next(element.text for element in view.elements if element.text.endswith("="))
    left, sign, right, _ = problem.split()
    operation = {"+": operator.add, "-": operator.sub, "x": operator.mul}[sign]
    return _fill_and_submit(view, str(operation(int(left), int(right))))


SOLUTIONS: dict[str, Callable[[View], Move]] = {
    "choose-list": _choose_list,
    "click-button": _click_button,
    "click-checkboxes": _click_checkboxes,
    "click-dialog": _click_dialog,
    "click-link": _click_link,
    "click-option": _click_option,
    "click-tab": _click_tab,
    "enter-password": _enter_password,
    "enter-text": _enter_quoted,
    "focus-text-2": _focus_text,
    "login-user": _enter_quoted,
    "read-table": _read_table,
    "simple-arithmetic": _simple_arithmetic,
}
