"""Times every contender with llama-bench, in turns."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from layoutc.measure.bench_llama import Contender
from layoutc.measure.compare.settings import DEFAULT, NO_REPACK, OURS, Settings
from layoutc.measure.timing import Sample, alternate, take_turns

SPEEDS = ("prefill_tps", "decode_tps")
_HOPELESS = 0.75  # of stock's best speed: more than a noisy machine takes from one run
Figures = dict[str, dict[str, Sample]]  # by what was measured, then by contender


@dataclass(frozen=True)
class Timer:
    bench: Path
    contenders: Mapping[str, Contender]
    settings: Settings
    say: Callable[[str], object]

    def warm_up(self) -> None:
        """layoutc calibrates its reads while a model first runs, which a server pays for once."""
        for name in filter(self.contenders.__contains__, OURS):
            self.say(f"Warming up: {name}")
            self.contenders[name].speeds(self.bench, self.settings.prompt, self.settings.generated)

    def at_context(self, context: int) -> Figures:
        """All run the first round. A stock setting that is then far behind in both phases runs no more."""
        readings: defaultdict[str, list[dict[str, float]]] = defaultdict(list)

        def run(name: str) -> None:
            self.say(
                f"Timing at context {context:,}, round {len(readings[name]) + 1} of {self.settings.rounds}: {name}"
            )
            work = self.settings.prompt, self.settings.generated, context
            readings[name].append(self.contenders[name].speeds(self.bench, *work))

        take_turns({name: functools.partial(run, name) for name in self.contenders}, 1)
        best = {key: max(runs[0][key] for name, runs in readings.items() if name not in OURS) for key in SPEEDS}
        left = [
            name for name in readings if name in OURS or any(readings[name][0][k] > _HOPELESS * best[k] for k in SPEEDS)
        ]
        take_turns({name: functools.partial(run, name) for name in reversed(left)}, self.settings.rounds - 1)
        return {
            key: {name: Sample(tuple(each[key] for each in runs)) for name, runs in readings.items()}
            for key in (*SPEEDS, "peak_mib")
        }

    def starts(self) -> dict[str, Sample]:
        def warm_start(contender: Contender) -> float:
            contender.try_out(self.bench)  # a small board's page cache may not hold both files
            return contender.first_token(self.bench)

        self.say("Timing starts")
        names = filter(self.contenders.__contains__, (DEFAULT, NO_REPACK, *OURS))
        runs = {name: functools.partial(warm_start, self.contenders[name]) for name in names}
        return alternate(runs, self.settings.rounds)
