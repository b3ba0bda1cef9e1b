"""A user's hook finds the trainer as it would under detectron2."""

import raydet
from tests.support.jobs import hook


def test_a_hook_that_is_named_like_one_of_ours_gets_its_own_state_back(toy):
    settings = {"training.ema": 0.9, "hooks": [hook("EmaHook")]}
    raydet.train(toy(settings | {"training.steps": 2}))
    assert raydet.train(toy(settings | {"training.steps": 4})).metrics["counted"] == 4


def test_a_hook_finds_the_others_in_the_trainer(toy):
    assert raydet.train(toy({"hooks": [hook("EmaHook")] * 2})).metrics["alike"] == 2
