"""Sample answers from the model in training, and reward them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from lowprec.chat.prompts import Prompt
from lowprec.config.schema import setting
from lowprec.data import Examples
from lowprec.data.cases import Case
from lowprec.decoding.answers import Answer
from lowprec.decoding.backends.base import Backend
from lowprec.decoding.engine import Engine
from lowprec.decoding.generation import Generation
from lowprec.decoding.sampling import Sampling, random_stream
from lowprec.distributed.world import SharedError
from lowprec.errors import ConfigError, RunError
from lowprec.scoring.metrics import Metric
from lowprec.scoring.scorer import case_prompt
from lowprec.trainable.base import Trainable
from lowprec.training.objectives.base import Setup

_AT_ONCE = 32  # answers in the decoder's batch


@dataclass(kw_only=True)
class SampledGeneration(Generation):
    """An objective's own sampling, which owes nothing to how the model was scored."""

    temperature: float | None = setting(1.0, "The higher, the more varied the answers")

    def __post_init__(self) -> None:
        for key in dataclasses.fields(Sampling):
            if getattr(self, key.name, key.default) is None and key.name != "max_new_tokens":
                setattr(self, key.name, 1.0 if key.name == "temperature" else key.default)


class Rollout(NamedTuple):
    """One answer."""

    prompt: list[int]
    tokens: list[int]  # as they were sampled, with the stop token if one came
    log_probs: list[float]  # the decoder's, at the sampling's temperature
    answer: Answer
    reward: float = math.nan


class Sampler:
    """Making one checks every prompt, and needs no weights."""

    def __init__(self, given: Generation, rewards: Sequence[Metric], setup: Setup) -> None:
        generation = given.for_model(setup.source)  # for its constraint, and room for its answers
        generation = dataclasses.replace(generation, top_k=given.top_k)
        self._generation, self._rewards, self._setup = generation, rewards, setup
        self.sampling = generation.sampling(setup.seed)
        self._form = generation.form(setup.source, setup.examples.answers.labels)
        self._backend: Backend | None = None
        self.longest_prompt = 0
        self._columns: dict[str, None] = {}  # of all rows, since a file's may differ
        for examples in filter(None, (setup.examples, setup.validation)):
            for case in self.cases(examples, np.arange(len(examples))):
                self._check(case, case_prompt(case, examples, setup.source, generation))
        for reward in rewards:
            if reward.trl_function:
                reward.trl_function.check(["completion_ids", "trainer_state", *self._columns])
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)  # as much of TRL's as a reward may read

    def _check(self, case: Case, prompt: Prompt) -> None:
        self.longest_prompt = max(self.longest_prompt, len(prompt.ids))
        self._columns |= dict.fromkeys(case.record)
        for reward in self._rewards:
            reward.check(case)

    @staticmethod
    def cases(examples: Examples, indices: np.ndarray) -> list[Case]:
        cases = [case for case in examples.subset(indices).cases() if case]
        if len(cases) < len(indices):
            raise ConfigError("grpo needs prompts, and this data was read as plain text. Set dataset.column_map.input.")
        return cases

    def cached_tokens(self, answers: int) -> int:
        """The most that the decoder holds at once, in a step of that many answers."""
        return min(answers, _AT_ONCE) * (self.longest_prompt + self.sampling.max_new_tokens)

    def sample(self, model: Trainable, examples: Examples, cases: list[Case], count: int, seed: int) -> list[Rollout]:
        """`count` rewarded answers to each case, one group after another. Each rank samples some, and gets all."""
        world = self._setup.world
        self._backend = self._setup.decoding.backend(model, self._backend)
        engine, asked = Engine(self._backend, self._setup.source.tokenizer, _AT_ONCE), {}
        prompts = [case_prompt(case, examples, self._setup.source, self._generation) for case in cases]
        total = len(cases) * count
        for place in range(total * world.rank // world.size, total * (world.rank + 1) // world.size):
            prompt = prompts[place // count]
            [request] = self._form.requests(prompt, self.sampling)
            request.generator, request.top_log_probs = random_stream(seed, place), 0
            request.log_prob_temperature = self.sampling.temperature
            asked[engine.add(request)] = prompt
        while engine.busy:
            engine.step()
        engine.close()
        own = [
            Rollout(
                prompt.ids,
                [each.token for each in request.log_probs],
                [each.log_prob for each in request.log_probs],
                self._form.answer(prompt, request),
            )
            for request, prompt in asked.items()
        ]
        rollouts = [rollout for share in world.gather(own) for rollout in share]
        rewards = world.broadcast(self._rewarded(rollouts, cases, count) if world.is_main else None)
        if isinstance(rewards, str):
            raise SharedError(rewards)
        return [rollout._replace(reward=reward) for rollout, reward in zip(rollouts, rewards, strict=True)]

    def _rewarded(self, rollouts: list[Rollout], cases: list[Case], count: int) -> list[float] | str:
        """Each answer's reward, or what went wrong."""
        try:
            totals = self._from_trl_functions(rollouts, [case for case in cases for _ in range(count)])
        except RunError as error:
            return str(error)
        singly = [reward for reward in self._rewards if not reward.trl_function]
        for place, answer in enumerate(rollout.answer for rollout in rollouts):
            # An answer that was cut short is not yet an answer, whatever number it happens to end in.
            earned = [reward for reward in singly if not (answer.cut_short and reward.is_built_in)]
            try:
                totals[place] += sum(reward(answer, cases[place // count]) for reward in earned)
            except RunError as error:
                return f"{error} The answer was {answer.whole!r:.500}."
        return totals

    def _from_trl_functions(self, rollouts: list[Rollout], cases: list[Case]) -> list[float]:
        cases = [replace(case, record=self._columns | case.record) for case in cases]
        answers, totals = [each.answer for each in rollouts], np.zeros(len(rollouts))
        for reward in self._rewards:
            if reward.trl_function:
                ids = [list(each.tokens) for each in rollouts]
                totals += reward.of_step(answers, cases, completion_ids=ids, trainer_state=self.trainer_state)
        return totals.tolist()

    def close(self) -> None:
        self._backend = None
