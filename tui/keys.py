"""The viewer's key bindings. The footer, the help and the command palette are all made from this table."""

from typing import NamedTuple

from textual.binding import Binding


class Key(NamedTuple):
    keys: str
    """As Textual names them."""
    shown: str
    action: str
    words: str
    footer: str = ""


GROUPS = {
    "Move": (
        Key("right,l", "→ l", "step(1)", "Next step", "Step"),
        Key("left,h", "← h", "step(-1)", "Previous step"),
        Key("shift+right,L", "⇧→ L", "leap(1)", "Forwards by a quarter of the timeline"),
        Key("shift+left,H", "⇧← H", "leap(-1)", "Backwards by a quarter of the timeline"),
        Key("home,g", "Home g", "first", "First step"),
        Key("end,G", "End G", "last", "Last step, and follow the recording"),
        Key("colon", ":", "go_to", "Go to a step"),
        Key("down,j", "↓ j", "move(1)", "Next request, field or line in the pane"),
        Key("up,k", "↑ k", "move(-1)", "Previous request, field or line in the pane"),
        Key("pagedown,ctrl+d", "PgDn ^d", "page(1)", "A page down in the pane"),
        Key("pageup,ctrl+u", "PgUp ^u", "page(-1)", "A page up in the pane"),
        Key("J", "J", "request(1)", "Next request"),
        Key("K", "K", "request(-1)", "Previous request"),
    ),
    "Find": (
        Key("f", "f", "finding(1)", "Next finding", "Finding"),
        Key("F", "F", "finding(-1)", "Previous finding"),
        Key("right_square_bracket", "]", "change(1)", "Next change of this request"),
        Key("left_square_bracket", "[", "change(-1)", "Previous change of this request"),
        Key("full_stop", ".", "field_change(1)", "Next change of this field"),
        Key("comma", ",", "field_change(-1)", "Previous change of this field"),
        Key("enter", "Enter", "history", "The history of this field", "History"),
        Key("b", "b", "block", "Who held a KV block"),
        Key("slash", "/", "search", "Search by id or text, or: at 14:03, slowest 5", "Search"),
        Key("ampersand", "&", "filter", "Filter by a condition"),
        Key("n", "n", "match(1)", "Next match of the filter"),
        Key("N", "N", "match(-1)", "Previous match of the filter"),
        Key("escape", "Esc", "clear", "Clear the filter"),
    ),
    "Look": (
        Key("1", "1", "pane(0)", "Timeline"),
        Key("2", "2", "pane(1)", "Step"),
        Key("3", "3", "pane(2)", "Request"),
        Key("4", "4", "pane(3)", "Findings and traceback"),
        Key("tab", "Tab", "next_pane(1)", "Next pane", "Pane"),
        Key("shift+tab", "⇧Tab", "next_pane(-1)", "Previous pane"),
        Key("i", "i", "info", "This request's text, times and delays"),
        Key("O", "O", "overview", "The overview: plots over time"),
        Key("R", "R", "ranks", "Data-parallel ranks side by side, around this step"),
        Key("z", "z", "enlarge", "This pane alone, and back"),
        Key("plus", "+", "zoom(-1)", "Zoom in"),
        Key("minus", "-", "zoom(1)", "Zoom out"),
        Key("0", "0", "zoom(None)", "The whole trace, or single steps"),
        Key("a", "a", "all_rows", "All requests of the step, or a few"),
        Key("t", "t", "toggle_dark", "Light or dark"),
    ),
    "Two runs": (
        Key("x", "x", "difference", "Their first difference"),
        Key("greater_than_sign", ">", "shift(1)", "Move run B a step on"),
        Key("less_than_sign", "<", "shift(-1)", "Move run B a step back"),
        Key("equals_sign", "=", "align", "Align them by this request's tokens"),
        Key("o", "o", "other_engine", "This request on the other engine"),
        Key("D", "D", "debug(1)", "The debugger, in run B"),
    ),
    "More": (
        Key("d", "d", "debug(0)", "Python's debugger inside vLLM, at this step", "Debug"),
        Key("question_mark", "?", "help", "Help", "Help"),
        Key("q", "q", "quit", "Quit", "Quit"),
    ),
}
KEYS = [key for group in GROUPS.values() for key in group]
_FOOTER_KEYS = {"step(1)": "←→", "history": "⏎"}
# With priority a key's action is over before the next key is read, so what follows `:` goes to its question.
BINDINGS = [
    Binding(it.keys, it.action, it.footer or it.words, bool(it.footer), _FOOTER_KEYS.get(it.action), True, it.words)
    for it in KEYS
]
