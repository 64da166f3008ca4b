"""What a feature supplies to the rest of the replayer. Every part has a default that does nothing."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from vllm_trace.engine.provision.changes import Change
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, LifeKey
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.removers import Remover


class Question(NamedTuple):
    """What an answer in a recording is filed under, so that other code can ask for it in another order."""

    name: str
    life: LifeKey | None = None
    context: tuple[int, ...] = ()
    """Whatever else the answer depends on."""


class RecordedAnswers:
    """Gives a guided run a recording's answers. This class repeats them in their order, and then has none."""

    def __init__(self, state: RunState, recorded: Mapping[Question, list[ev.Fields]]) -> None:
        self.state, self.recorded = state, recorded
        self.asked: Counter[Question] = Counter()
        self.invented = 0
        """How many answers that bear on scheduling had to be made up."""

    def answer(self, question: Question, args: list[Any], *, diverged: bool) -> ev.Fields:
        """`asked` does not count this call yet. `diverged` says that the run no longer goes as the recording did."""
        answers, number = self.recorded.get(question, []), self.asked[question]
        return answers[number] if number < len(answers) else {}


class RequiredCall(NamedTuple):
    """A call to the outside world that a patch may not drop, since that could hide a race and fix nothing."""

    name: str
    is_due: Callable[[Life, bool], object]
    """Whether a request got far enough for it. The second argument says whether the request was ever scheduled."""
    if_missing: str


class Exercise(NamedTuple):
    """A short, healthy scenario that a patch must still pass if the input uses the feature."""

    title: str
    script: str
    used_by: tuple[str, ...]
    """An input uses the feature if the name of one of its answers or utility calls begins with one of these."""
    connector: str | None = None
    """The real KV connector that it runs, which not every release has."""
    frontend: bool = False
    ranks: int = 1


class StockValues(NamedTuple):
    """Replacements for a sampling parameter that holds users' text, the plainest first."""

    noun: str
    values: Sequence[Any]


class Feature:
    name = ""
    """As `trace fuzz --without` takes it."""
    share = 0.0
    """Of the generated engines that have it."""
    is_on_request = False
    """A search uses it only if it is named, or if it runs a changed file."""
    is_a_connector = False
    """An engine has at most one of the real ones."""
    files: tuple[str, ...] = ()
    """Parts of the paths of vLLM's files that only it runs. A search of a change to them prefers it."""
    classes: tuple[str, ...] = ()
    """Those that only it runs, in files that others run too."""
    brings: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    """The features that a generated engine gets with it, and those that it then does without."""
    favours: ClassVar[Mapping[str, float]] = {}
    """Features for which it has code of its own, each with a further chance that a generated engine gets it."""
    answer_prefix = ""
    """The names of its answers begin with this and a dot."""
    observers: Sequence[type[Observer]] = ()
    """Its checks. They follow every run."""
    recorded_answers = RecordedAnswers
    required_calls: Sequence[RequiredCall] = ()
    exercise: Exercise | None = None
    ingredients: ClassVar[Mapping[str, Remover]] = {}
    """What `trace shrink` may report that a failure needs, each with the function that takes it out."""
    stock_sampling: ClassVar[Mapping[str, StockValues]] = {}

    def runs_one_of(self, files: Collection[str]) -> bool:
        return any(part in file for part in self.files for file in files)

    def runs_a_part_of(self, change: Change) -> bool:
        return self.runs_one_of(change.files) or any(it.function.startswith(self.classes) for it in change.lines)

    def scripted_answer(self, name: str, args: list[Any], send: s.Send, asked: int, state: RunState) -> ev.Fields:
        """What a scenario answers about the request that `send` submitted, the `asked`th time that it is asked this."""
        return {}

    def delay(self, name: str, send: s.Send) -> int | None:
        """How often a scenario answers this with "not yet". None if it is no answer of that kind."""
        return None

    def context(self, name: str, args: list[Any], request_id: str, state: RunState) -> tuple[int, ...]:
        """See `Question.context`."""
        return ()

    def transcribe(self, send: s.Send, answers: Sequence[ev.Answer]) -> s.Send:
        """Give a `submit` the keys that make a scenario answer as the recording did about that request."""
        return send

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        """For `trace fuzz`: keys of [engine]. This and the hooks below are called for engines that have the feature."""
        return {}

    def generate_model(self, rng: random.Random, model: s.Model) -> s.Model:
        return model

    def generate_prefiller(self, rng: random.Random, engine: s.Scenario) -> ev.Fields:
        """Keys of [prefiller]."""
        return {}

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        """Keys of a `submit`."""
        return {}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        """How likely `generate_action` is to be chosen next. A further submit has the weight 1."""
        return 0

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        raise NotImplementedError

    def generate_lines(self, rng: random.Random, actions: Callable[[], Sequence[s.Arriving]]) -> Sequence[s.Line]:
        """Now and then, several lines that belong together. `actions` generates some ordinary ones."""
        return ()

    def generate_ending(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> Sequence[s.Line]:
        """Lines for the end of a script, which bring to light what it has left behind."""
        return ()
